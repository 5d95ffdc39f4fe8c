//! Reading `SHMEM_SYMMETRIC_SIZE`.

/// The bytes that a size such as `2.5G` stands for, rounded up to 64 KiB. The standard ignores
/// all that follows the first letter of the unit.
pub fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(['k', 'm', 'g', 't']).unwrap_or(text.len()));
    let shift = unit.chars().next().and_then(|letter| " kmgt".find(letter)).unwrap_or(0) * 10;
    let bytes = number.trim().parse::<f64>().ok()? * (1_u64 << shift) as f64;
    (0.0..1e17).contains(&bytes).then(|| (bytes.ceil() as usize).max(1).next_multiple_of(1 << 16))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_the_standard_says() {
        for (text, bytes) in [
            ("20m", 20 << 20),
            ("3.1M", 50 << 16),
            ("20kk", 1 << 16),
            (".5m", 1 << 19),
            ("2 GB", 2 << 30),
            ("0", 1 << 16),
            ("1e6", 1 << 20),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        assert!(
            ["", "m", "-1k", "nan", "5x", "1e30t"].iter().all(|text| parse_size(text).is_none())
        );
    }
}
