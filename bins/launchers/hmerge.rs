//! Launches `hpipe` as `hmerge`.

#![no_main]

mod launcher;
