//! The shared tokenizer and parser. Types, column lists, keys, partitions and expressions each add their grammar rules.

mod parser;
mod token;

pub use parser::Parser;
pub use token::{LexerMode, Token, tokenize};
