//! Launches `hpipe` as `hql`.

#![no_main]

mod launcher;
