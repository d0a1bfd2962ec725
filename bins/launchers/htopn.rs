//! Launches `hpipe` as `htopn`.

#![no_main]

mod launcher;
