//! MessagePack values as trees, which need no type.

use rmp::Marker;
use rmpv::ValueRef;

use crate::rpc::codec::Flaw;

/// The value that this side has written to `bytes`.
pub(super) fn parse(mut bytes: &[u8]) -> Result<ValueRef<'_>, Flaw> {
    read(&mut bytes, &mut { usize::MAX })
}

/// Takes the first value off `bytes`, whose depth has been checked. A node is far larger than the one byte
/// that can stand for it, so lists and maps are charged to `memory_left` before they are made.
pub(super) fn read<'a>(
    bytes: &mut &'a [u8],
    memory_left: &mut usize,
) -> Result<ValueRef<'a>, Flaw> {
    match bytes.first().map(|&byte| Marker::from_u8(byte)) {
        Some(Marker::FixArray(_) | Marker::Array16 | Marker::Array32) => {
            let length = rmp::decode::read_array_len(bytes).map_err(Flaw::other)?;
            let mut list = allocate(length, memory_left)?;
            for _ in 0..length {
                list.push(read(bytes, memory_left)?);
            }
            Ok(ValueRef::Array(list))
        }
        Some(Marker::FixMap(_) | Marker::Map16 | Marker::Map32) => {
            let length = rmp::decode::read_map_len(bytes).map_err(Flaw::other)?;
            let mut entries = allocate(length, memory_left)?;
            for _ in 0..length {
                entries.push((read(bytes, memory_left)?, read(bytes, memory_left)?));
            }
            Ok(ValueRef::Map(entries))
        }
        _ => rmpv::decode::read_value_ref(bytes).map_err(Flaw::other),
    }
}

fn allocate<T>(length: u32, memory_left: &mut usize) -> Result<Vec<T>, Flaw> {
    let Some(left) = memory_left.checked_sub(size_of::<T>().saturating_mul(length as usize)) else {
        return Err(Flaw::mismatch(
            "comparing the two would take more memory than 64 MiB and 16 times the message; send fewer elements",
        ));
    };
    *memory_left = left;
    Ok(Vec::with_capacity(length as usize))
}

pub(super) fn bytes_of(value: &ValueRef) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value_ref(&mut bytes, value).expect("a vector takes any bytes");
    bytes
}

pub(super) fn text_of<'a>(value: &'a ValueRef) -> Option<&'a str> {
    if let ValueRef::String(text) = value { text.as_str() } else { None }
}

/// The names and the values of a list of arguments, in turns. With no arguments, that is nil.
pub(super) fn names_and_values<'a>(arguments: &'a ValueRef<'a>) -> &'a [ValueRef<'a>] {
    arguments.as_array().map_or(&[], Vec::as_slice)
}
