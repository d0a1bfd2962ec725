//! Launches `hpipe` as `hmap`.

#![no_main]
#![cfg_attr(panic = "abort", no_std)]

mod launcher;
