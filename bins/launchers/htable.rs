//! Launches `hpipe` as `htable`.

#![no_main]

mod launcher;
