//! Hash functions, and encodings between bytes and strings.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::key::hash::HashScheme;
use hpipe_core::value::{Type, Value, Vector};
use hpipe_core::{failure, usage};
use sha2::Digest;

use super::definition::Parameter::{Any, Integer, Text, Variadic};
use super::definition::{Function, bind_kernel, bind_nested_kernel, coerce_arguments, define_custom, define_simple};
use crate::call::Call;
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "hash",
        "Hive 2's hash of the arguments, as used by --hash hive-v1",
        ("hash('ab', 1)", "96256"),
        &[Any, Variadic],
        |arguments| bind_hash(arguments, HashScheme::HiveV1),
    ),
    define_custom(
        "murmur_hash",
        "Hive 3's hash of the arguments, which assigns rows to buckets",
        ("murmur_hash('a')", "1086686554"),
        &[Any, Variadic],
        |arguments| bind_hash(arguments, HashScheme::Hive),
    ),
    define_simple(
        "md5",
        "the MD5 digest in hexadecimal",
        ("md5('')", "d41d8cd98f00b204e9800998ecf8427e"),
        &[Text],
        Type::String,
        |call| call.map(|text: &[u8]| encode_hex(call, &md5::Md5::digest(text), LOWERCASE_HEX_DIGITS)),
    ),
    define_simple(
        "sha1 sha",
        "the SHA-1 digest",
        ("substr(sha1('abc'), 1, 8)", "a9993e36"),
        &[Text],
        Type::String,
        |call| call.map(|text: &[u8]| encode_hex(call, &sha1::Sha1::digest(text), LOWERCASE_HEX_DIGITS)),
    ),
    define_simple(
        "sha2",
        "the SHA-2 digest of 224, 256, 384 or 512 bits",
        ("substr(sha2('abc', 256), 1, 8)", "ba7816bf"),
        &[Text, Integer],
        Type::String,
        |call| {
            call.try_map2(|text: &[u8], bit_length: i64| {
                Ok(Some(match bit_length {
                    224 => encode_hex(call, &sha2::Sha224::digest(text), LOWERCASE_HEX_DIGITS),
                    0 | 256 => encode_hex(call, &sha2::Sha256::digest(text), LOWERCASE_HEX_DIGITS),
                    384 => encode_hex(call, &sha2::Sha384::digest(text), LOWERCASE_HEX_DIGITS),
                    512 => encode_hex(call, &sha2::Sha512::digest(text), LOWERCASE_HEX_DIGITS),
                    _ => return Err(failure!("the bit length of sha2 must be 224, 256, 384 or 512, not {bit_length}")),
                }))
            })
        },
    ),
    define_simple("crc32", "the CRC-32 checksum", ("crc32('ABC')", "2743272264"), &[Text], Type::BigInt, |call| {
        call.map(|text: &[u8]| {
            let mut checksum = flate2::Crc::new();
            checksum.update(text);
            i64::from(checksum.sum())
        })
    }),
    define_simple("base64", "encodes bytes as Base64", ("base64('hive')", "aGl2ZQ=="), &[Text], Type::String, |call| {
        call.map(|bytes: &[u8]| call.alloc_text(STANDARD.encode(bytes)))
    }),
    define_simple(
        "unbase64",
        "decodes Base64 to bytes",
        ("unbase64('aGl2ZQ==')", "hive"),
        &[Text],
        Type::Binary,
        |call| {
            call.try_map(|text: &[u8]| {
                let digits: Vec<u8> =
                    text.iter().copied().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=').collect();
                STANDARD_NO_PAD
                    .decode(digits.replace("-", "+").replace("_", "/"))
                    .map(|bytes| Some(call.alloc_text(bytes)))
                    .map_err(|_| failure!("{} is not valid Base64", quote_value(text)))
            })
        },
    ),
    define_custom(
        "hex",
        "an integer, or the bytes of a string, in hexadecimal",
        ("hex(255)", "FF"),
        &[Any],
        |arguments| {
            if arguments[0].kind.ty().is_int() {
                bind_kernel(arguments, Type::String, |call| {
                    call.map(|number: i64| call.alloc_text(format!("{number:X}")))
                })
            } else {
                bind_kernel(coerce_arguments("the function", &[Text], arguments)?, Type::String, |call| {
                    call.map(|bytes: &[u8]| encode_hex(call, bytes, b"0123456789ABCDEF"))
                })
            }
        },
    ),
    define_simple(
        "unhex",
        "decodes hexadecimal digits to bytes",
        ("unhex('6869')", "hi"),
        &[Text],
        Type::Binary,
        |call| {
            call.try_map(|text: &[u8]| {
                let parse_byte = |pair: &[u8]| {
                    pair.iter().try_fold(0, |byte, &digit| Some(byte * 16 + char::from(digit).to_digit(16)? as u8))
                };
                text.rchunks(2)
                    .rev()
                    .map(parse_byte)
                    .collect::<Option<Vec<u8>>>()
                    .map(|bytes| Some(call.alloc_text(bytes)))
                    .ok_or_else(|| failure!("{} is not hexadecimal", quote_value(text)))
            })
        },
    ),
    define_simple(
        "encode",
        "encodes a string in US-ASCII, ISO-8859-1, UTF-8, UTF-16, UTF-16BE or UTF-16LE",
        ("hex(encode('é', 'ISO-8859-1'))", "E9"),
        &[Text, Text],
        Type::Binary,
        |call| {
            call.try_map2(|text: &[u8], charset: &[u8]| {
                Charset::from_name(charset)?.encode(text).map(|bytes| Some(call.alloc_text(bytes)))
            })
        },
    ),
    define_simple(
        "decode",
        "decodes bytes in a character set to a string",
        ("decode(unhex('E9'), 'ISO-8859-1')", "é"),
        &[Text, Text],
        Type::String,
        |call| {
            call.try_map2(|bytes: &[u8], charset: &[u8]| {
                Charset::from_name(charset)?.decode(bytes).map(|text| Some(call.alloc_text(text)))
            })
        },
    ),
];

const LOWERCASE_HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";

pub(super) fn encode_hex<'a>(call: &Call<'a, '_>, bytes: &[u8], digits: &[u8; 16]) -> &'a [u8] {
    call.chunk.arena.alloc_slice_fill_with(bytes.len() * 2, |index| {
        digits[usize::from(bytes[index / 2] >> (4 - index % 2 * 4) & 15)]
    })
}

fn bind_hash(arguments: Vec<TypedExpr>, scheme: HashScheme) -> Result<TypedExpr> {
    let types: Vec<Type> = arguments.iter().map(|argument| argument.kind.ty()).collect();
    bind_nested_kernel(arguments, Type::Int, move |call, arguments| {
        call.compute_vector(Type::Int, |row| {
            combine_hashes(arguments.iter().zip(&types).map(|(values, &ty)| hash_row(scheme, values, row, ty)))
                .map(|hash| Value::Int(hash.into()))
        })
    })
}

fn combine_hashes(mut hashes: impl Iterator<Item = Result<i32>>) -> Result<i32> {
    hashes.try_fold(0i32, |sum, hash| Ok(sum.wrapping_mul(31).wrapping_add(hash?)))
}

fn hash_row(scheme: HashScheme, values: &Vector, row: usize, ty: Type) -> Result<i32> {
    if !ty.is_nested() {
        return hash_scalar(scheme, values.get(row), ty);
    }
    let children = &values.as_nested().children;
    let hash_children =
        |item| children.iter().zip(ty.iter_child_types()).map(move |(child, ty)| hash_row(scheme, child, item, ty));
    match ty {
        // In every scheme, Hive hashes a map's values as Hive 2 does.
        Type::Map(&[key_type, value_type]) => values.get_items(row).try_fold(0i32, |sum, item| {
            let key_hash = hash_row(scheme, &children[0], item, key_type)?;
            Ok(sum.wrapping_add(key_hash ^ hash_row(HashScheme::HiveV1, &children[1], item, value_type)?))
        }),
        Type::Union(members) => match values.get_union_tag(row) {
            Some(tag) => hash_row(scheme, &children[1 + tag], values.get_items(row).start, members[tag]),
            None => Ok(0),
        },
        _ => combine_hashes(values.get_items(row).flat_map(hash_children)),
    }
}

fn hash_scalar(scheme: HashScheme, value: Value, ty: Type) -> Result<i32> {
    match (&value, ty) {
        // The tools do not enforce the range of an integer column's type, so an out-of-range value is hashed as a
        // bigint.
        (&Value::Int(number), _) if ty.is_int() && !ty.can_represent(number) => {
            hash_scalar(scheme, value, Type::BigInt)
        }
        _ => scheme
            .hash_values(std::iter::once((ty.to_physical(), &value)))
            .ok_or_else(|| failure!("this value cannot be hashed as {}", ty.format_with_article())),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Charset {
    /// A single-byte character set, with its maximum code point.
    SingleByte(u8),
    Utf8,
    Utf16 {
        has_bom: bool,
        is_little_endian: bool,
    },
}

impl Charset {
    fn from_name(name: &[u8]) -> Result<Self> {
        Ok(match &name.to_ascii_uppercase()[..] {
            b"US-ASCII" | b"ASCII" => Self::SingleByte(0x7F),
            b"ISO-8859-1" | b"LATIN1" => Self::SingleByte(0xFF),
            b"UTF-8" | b"UTF8" => Self::Utf8,
            name @ (b"UTF-16" | b"UTF-16BE" | b"UTF-16LE") => {
                Self::Utf16 { has_bom: name == b"UTF-16", is_little_endian: name == b"UTF-16LE" }
            }
            _ => {
                return Err(usage!(
                    "unknown character set {}; expected US-ASCII, ISO-8859-1, UTF-8, UTF-16, UTF-16BE or UTF-16LE",
                    quote_value(name)
                ));
            }
        })
    }

    fn encode(self, text: &[u8]) -> Result<Vec<u8>> {
        let encoded = text.to_str().ok().and_then(|text| match self {
            Self::SingleByte(max_code_point) => text
                .chars()
                .map(|character| u8::try_from(character).ok().filter(|&byte| byte <= max_code_point))
                .collect(),
            Self::Utf8 => Some(text.into()),
            Self::Utf16 { has_bom, is_little_endian } => {
                let bom = (has_bom && !text.is_empty()).then_some(0xFEFF);
                let units = bom.into_iter().chain(text.encode_utf16());
                Some(units.flat_map(if is_little_endian { u16::to_le_bytes } else { u16::to_be_bytes }).collect())
            }
        });
        encoded.ok_or_else(|| failure!("{} cannot be encoded in the specified character set", quote_value(text)))
    }

    fn decode(self, bytes: &[u8]) -> Result<String> {
        let decoded = match self {
            Self::SingleByte(max_code_point) => {
                bytes.iter().map(|&byte| (byte <= max_code_point).then_some(char::from(byte))).collect()
            }
            Self::Utf8 => bytes.to_str().ok().map(String::from),
            Self::Utf16 { has_bom, is_little_endian } => {
                let default_encoding = if is_little_endian { encoding_rs::UTF_16LE } else { encoding_rs::UTF_16BE };
                let detected = if has_bom { encoding_rs::Encoding::for_bom(bytes) } else { None };
                let (encoding, bom_len) = detected.unwrap_or((default_encoding, 0));
                encoding.decode_without_bom_handling_and_without_replacement(&bytes[bom_len..]).map(String::from)
            }
        };
        decoded.ok_or_else(|| failure!("{} is not valid in the specified character set", quote_value(bytes)))
    }
}
