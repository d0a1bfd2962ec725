//! Launches `hpipe` as `hjob`.

#![no_main]
#![cfg_attr(panic = "abort", no_std)]

mod launcher;
