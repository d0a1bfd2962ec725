//! The S3 client.

mod client;
mod http;
mod requests;

pub(super) use client::ObjectLocation;
