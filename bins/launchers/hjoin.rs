//! Launches `hpipe` as `hjoin`.

#![no_main]

mod launcher;
