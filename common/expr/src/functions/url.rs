//! Functions that extract the components of a URL.

use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::value::Type;

use super::definition::Parameter::{Optional, Text};
use super::definition::{Function, define_simple};

pub const FUNCTIONS: &[Function] = &[define_simple(
    "parse_url",
    "a URL's HOST, PATH, QUERY, REF, PROTOCOL, FILE, AUTHORITY or USERINFO; or the value of a QUERY parameter",
    ("parse_url('http://a.org/p?k=1', 'QUERY', 'k')", "1"),
    &[Text, Text, Optional, Text],
    Type::String,
    |call| {
        let (urls, components) = (call.text_argument(0), call.text_argument(1));
        let keys = (call.arguments.len() > 2).then(|| call.text_argument(2));
        call.try_map_rows(|row| get_url_component(urls[row], components[row], keys.as_ref().map(|keys| keys[row])))
    },
)];

/// Returns `component` of `url`, or the value of the query parameter `key`. `url` is split as by Java's `URL`, without
/// decoding or normalization. Returns `None` if `url` is not a URL or has no such component.
pub fn get_url_component<'a>(url: &'a [u8], component: &[u8], key: Option<&[u8]>) -> Result<Option<&'a [u8]>> {
    let split_at_byte = |text: &'a [u8], byte: u8| {
        memchr::memchr(byte, text).map_or((text, None), |offset| (&text[..offset], Some(&text[offset + 1..])))
    };
    let is_scheme = |scheme: &[u8]| {
        scheme.first().is_some_and(u8::is_ascii_alphabetic)
            && scheme.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte))
    };
    let (scheme, rest) = split_at_byte(url.trim_ascii(), b':');
    let (rest, fragment) = split_at_byte(
        match rest {
            Some(rest) if is_scheme(scheme) => rest,
            _ => b"#",
        },
        b'#',
    );
    let (authority, file) = match rest.strip_prefix(b"//") {
        Some(rest) => rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len())),
        None => (&[][..], rest),
    };
    let (user_info, host_and_port) = authority
        .rsplit_once_str("@")
        .map_or((None, authority), |(user_info, host_and_port)| (Some(user_info), host_and_port));
    let value = match (component, key) {
        (b"PROTOCOL", None) => Some(scheme),
        (b"AUTHORITY", None) => rest.starts_with(b"//").then_some(authority),
        (b"USERINFO", None) => user_info,
        (b"HOST", None) => Some(
            host_and_port
                .rsplit_once_str(":")
                .filter(|(_, port)| !port.contains(&b']'))
                .map_or(host_and_port, |(host, _)| host),
        ),
        (b"FILE", None) => Some(file),
        (b"PATH", None) => Some(split_at_byte(file, b'?').0),
        (b"REF", None) => fragment,
        (b"QUERY", None) => split_at_byte(file, b'?').1,
        (b"QUERY", Some(key)) => split_at_byte(file, b'?').1.and_then(|query| {
            query.split(|&byte| byte == b'&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix(b"="))
        }),
        (_, Some(_)) => return Err(failure!("a key argument is valid only for the URL component QUERY")),
        _ => {
            return Err(failure!(
                "unknown URL component {}; expected HOST, PATH, QUERY, REF, PROTOCOL, FILE, AUTHORITY or USERINFO",
                quote_value(component)
            ));
        }
    };
    let is_url = is_scheme(scheme) && scheme.len() < url.trim_ascii().len();
    Ok(if is_url { value } else { None })
}
