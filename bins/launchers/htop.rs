//! Launches `hpipe` as `htop`.

#![no_main]

mod launcher;
