//! Launches `hpipe` as `hshuffle`.

#![no_main]

mod launcher;
