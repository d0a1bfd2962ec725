//! Launches `hpipe` as `hagg`.

#![no_main]

mod launcher;
