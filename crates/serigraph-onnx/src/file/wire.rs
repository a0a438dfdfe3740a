//! Protobuf fields as they lie in a file, so that an edit keeps all that it does not understand.

use prost::encoding::{self as wire, DecodeContext, WireType};

/// One field of a message.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    pub(crate) tag: u32,
    /// With its key and length.
    pub(crate) whole: &'a [u8],
    /// What follows the length. It is empty for a number.
    pub(crate) body: &'a [u8],
}

impl Field<'_> {
    /// The integer that it holds, if it holds one.
    pub(crate) fn number(mut self) -> Option<i64> {
        let (_, kind) = wire::decode_key(&mut self.whole).ok()?;
        let value = wire::decode_varint(&mut self.whole).ok()?;
        (kind == WireType::Varint).then_some(value as i64)
    }
}

fn split_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    match wire::decode_key(bytes).ok()? {
        (tag, WireType::LengthDelimited) => {
            let len = usize::try_from(wire::decode_varint(bytes).ok()?).ok()?;
            Some((tag, bytes.split_off(..len)?))
        }
        (tag, kind) => {
            wire::skip_field(kind, tag, bytes, DecodeContext::default()).ok()?;
            Some((tag, &bytes[..0]))
        }
    }
}

/// The fields of `message`. Whatever is damaged comes last, as one field of tag zero.
pub(crate) fn fields(mut message: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::from_fn(move || {
        let mut rest = Some(message).filter(|message| !message.is_empty())?;
        let (tag, body) = split_field(&mut rest).unwrap_or_else(|| {
            rest = &[];
            (0, &message[..0])
        });
        Some(Field { tag, whole: message.split_off(..message.len() - rest.len())?, body })
    })
}

/// What comes before a body of `len` bytes.
pub(crate) fn prefix(tag: u32, len: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::encode_key(tag, WireType::LengthDelimited, &mut bytes);
    wire::encode_varint(len, &mut bytes);
    bytes
}

/// A field that holds a string, bytes or a message.
pub(crate) fn nested(tag: u32, body: impl AsRef<[u8]>) -> Vec<u8> {
    [&prefix(tag, body.as_ref().len() as u64), body.as_ref()].concat()
}

/// A field that holds an integer.
pub(crate) fn number(tag: u32, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::int64::encode(tag, &value, &mut bytes);
    bytes
}

/// The string in the field `tag` of `message`, or an empty one.
pub(crate) fn text(message: &[u8], tag: u32) -> &str {
    let field = fields(message).filter(|field| field.tag == tag).last();
    field.and_then(|field| std::str::from_utf8(field.body).ok()).unwrap_or_default()
}

/// `message`, less its fields of these `tags`.
pub(crate) fn without(message: &[u8], tags: &[u32]) -> Vec<u8> {
    let kept = fields(message).filter(|field| !tags.contains(&field.tag));
    Vec::from_iter(kept.map(|field| field.whole)).concat()
}

/// `message`, with what `change` makes of each message at the end of the tags in `path`.
pub(crate) fn changed(
    message: &[u8],
    path: &[u32],
    change: &mut dyn FnMut(&[u8]) -> Vec<u8>,
) -> Vec<u8> {
    let Some((&tag, path)) = path.split_first() else { return change(message) };
    let rewrite = |field: Field<'_>| match field.tag == tag {
        true => nested(tag, changed(field.body, path, change)),
        false => field.whole.to_vec(),
    };
    fields(message).flat_map(rewrite).collect()
}
