//! Masking and AES encryption functions.

use aes::cipher::{Block, BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};
use bstr::ByteSlice;
use hpipe_core::error::Result;
use hpipe_core::value::{Type, Value, Vector};
use hpipe_core::{failure, usage};
use sha2::Digest;

use super::definition::Parameter::{Any, Integer, Optional, Text, Variadic};
use super::definition::{Function, bind_kernel, define_custom, define_simple};
use crate::call::Call;
use crate::chunk::EvalResult;
use crate::typing::TypedExpr;

const DEFAULT_CHARACTER_COUNT: i64 = 4;
/// The replacements of upper-case letters, lower-case letters, digits and other characters. `None` retains a character.
const DEFAULT_REPLACEMENTS: [Option<char>; 4] = [Some('X'), Some('x'), Some('n'), None];
const AES_BLOCK_LEN: usize = 16;

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "mask",
        "replaces upper-case letters with X, lower-case letters with x and digits with n, or with the next arguments",
        ("mask('Ab-12')", "Xx-nn"),
        &[Any, Optional, Any, Variadic],
        |arguments| bind_mask(arguments, 1, |_, _, _| true),
    ),
    define_custom(
        "mask_first_n",
        "masks the first characters, by default 4",
        ("mask_first_n('12345', 2)", "nn345"),
        &[Any, Optional, Integer, Any, Variadic],
        |arguments| bind_mask(arguments, 2, |index, _, count| index < count),
    ),
    define_custom(
        "mask_last_n",
        "masks the last characters, by default 4",
        ("mask_last_n('12345', 2)", "123nn"),
        &[Any, Optional, Integer, Any, Variadic],
        |arguments| bind_mask(arguments, 2, |index, len, count| len - index <= count),
    ),
    define_custom(
        "mask_show_first_n",
        "masks all but the first characters, by default 4",
        ("mask_show_first_n('12345', 2)", "12nnn"),
        &[Any, Optional, Integer, Any, Variadic],
        |arguments| bind_mask(arguments, 2, |index, _, count| index >= count),
    ),
    define_custom(
        "mask_show_last_n",
        "masks all but the last characters, by default 4",
        ("mask_show_last_n('12345', 2)", "nnn45"),
        &[Any, Optional, Integer, Any, Variadic],
        |arguments| bind_mask(arguments, 2, |index, len, count| len - index > count),
    ),
    define_custom(
        "mask_hash",
        "a string's SHA-256 in hex digits",
        ("substr(mask_hash('a'), 1, 8)", "ca978112"),
        &[Any],
        |arguments| {
            bind_kernel(require_text(arguments)?, Type::String, |call| {
                let texts = call.text_argument(0);
                call.build_text(|row, out| {
                    sha2::Sha256::digest(texts[row])
                        .iter()
                        .for_each(|byte| out.extend(format!("{byte:02x}").as_bytes()));
                    Ok(true)
                })
            })
        },
    ),
    define_simple(
        "aes_encrypt",
        "AES in ECB mode, as in Hive; NULL unless the key has 16, 24 or 32 bytes",
        ("base64(aes_encrypt('ABC', '1234567890123456'))", "y6Ss+zCYObpCbgfWfyNWTw=="),
        &[Text, Text],
        Type::Binary,
        |call| apply_aes(call, true),
    ),
    define_simple(
        "aes_decrypt",
        "the inverse of aes_encrypt",
        ("aes_decrypt(unbase64('y6Ss+zCYObpCbgfWfyNWTw=='), '1234567890123456')", "ABC"),
        &[Text, Text],
        Type::Binary,
        |call| apply_aes(call, false),
    ),
];

fn require_text(mut arguments: Vec<TypedExpr>) -> Result<Vec<TypedExpr>> {
    if let Some(ty) = arguments[0].kind.known_type().filter(|ty| !ty.is_text()) {
        return Err(usage!("masking {} is not supported; cast it to a string", ty.format_with_article()));
    }
    let text = arguments.remove(0).cast_to(Type::String)?;
    arguments.insert(0, text);
    Ok(arguments)
}

/// The replacements start at the argument with `first_replacement_index`. `is_masked` receives a character's index, the
/// number of characters, and the count argument.
fn bind_mask(
    mut arguments: Vec<TypedExpr>,
    first_replacement_index: usize,
    is_masked: fn(usize, usize, usize) -> bool,
) -> Result<TypedExpr> {
    let mut replacements = DEFAULT_REPLACEMENTS;
    for (replacement, argument) in
        replacements.iter_mut().zip(arguments.drain(first_replacement_index.min(arguments.len())..))
    {
        match argument.as_constant().ok_or_else(|| usage!("a replacement character must be a constant"))? {
            Value::Text(text) => *replacement = text.chars().next().or(*replacement),
            &Value::Int(code) => *replacement = u32::try_from(code).ok().and_then(char::from_u32),
            _ => {}
        }
    }
    bind_kernel(require_text(arguments)?, Type::String, move |call| {
        let (texts, counts) = (call.text_argument(0), call.argument_or(1, DEFAULT_CHARACTER_COUNT));
        call.build_text(|row, out| {
            let len = texts[row].chars().count();
            for (index, character) in texts[row].chars().enumerate() {
                let classes = [character.is_uppercase(), character.is_lowercase(), is_decimal_digit(character), true];
                let replacement = classes.iter().position(|&is_member| is_member).and_then(|class| replacements[class]);
                let character =
                    replacement.filter(|_| is_masked(index, len, counts[row].max(0) as usize)).unwrap_or(character);
                out.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
            }
            Ok(true)
        })
    })
}

fn transform_blocks<C: KeyInit + BlockCipherEncrypt + BlockCipherDecrypt>(
    key: &[u8],
    bytes: &mut [u8],
    is_encryption: bool,
) {
    let cipher = C::new_from_slice(key).expect("the key has the cipher's length");
    let (blocks, _) = Block::<C>::slice_as_chunks_mut(bytes);
    if is_encryption { cipher.encrypt_blocks(blocks) } else { cipher.decrypt_blocks(blocks) }
}

/// The text is padded as in PKCS #5.
fn apply_aes<'a>(call: &Call<'a, '_>, is_encryption: bool) -> EvalResult<Vector<'a>> {
    let (texts, keys) = (call.text_argument(0), call.text_argument(1));
    call.try_map_rows(|row| {
        let transform = match keys[row].len() {
            16 => transform_blocks::<aes::Aes128>,
            24 => transform_blocks::<aes::Aes192>,
            32 => transform_blocks::<aes::Aes256>,
            _ => return Ok(None),
        };
        let mut bytes = texts[row].to_vec();
        if is_encryption {
            let padding_len = AES_BLOCK_LEN - bytes.len() % AES_BLOCK_LEN;
            bytes.resize(bytes.len() + padding_len, padding_len as u8);
        }
        transform(keys[row], &mut bytes, is_encryption);
        if let Some(&padding_len) = bytes.last().filter(|_| !is_encryption) {
            let is_valid = bytes.len().is_multiple_of(AES_BLOCK_LEN)
                && (1..=AES_BLOCK_LEN).contains(&padding_len.into())
                && bytes.iter().rev().take(padding_len.into()).all(|&byte| byte == padding_len);
            if !is_valid {
                return Err(failure!("the value was not encrypted with this key"));
            }
            bytes.truncate(bytes.len() - usize::from(padding_len));
        }
        Ok(Some(call.alloc_text(bytes)))
    })
}

/// Whether `character` is a digit of any script. The excluded ranges have fractions, superscripts and numeric symbols.
fn is_decimal_digit(character: char) -> bool {
    character.is_numeric() && !matches!(character, '\u{b2}'..='\u{be}' | '\u{2070}'..='\u{33ff}')
}
