//! Launches `hpipe` as `hsort`.

#![no_main]
#![cfg_attr(panic = "abort", no_std)]

mod launcher;
