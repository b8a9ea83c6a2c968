//! Sizes in bytes, as people type them.

/// Parses `8`, `64K`, `1.5M`, `1MiB` or `1 gb`. Every suffix is a power of 1024, as in nccl-tests.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let malformed = || format!("{text:?} is not a size such as 8, 64K, 1M or 1G");
    let lower = text.trim().to_ascii_lowercase();
    let (number, suffix) = lower.split_at(lower.find(|c: char| c.is_alphabetic()).unwrap_or(lower.len()));
    let unit: u128 = match suffix {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return Err(malformed()),
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
    let scale = 10_u128.checked_pow(fraction.len() as u32).ok_or_else(malformed)?;
    if unit == 1 && !digits.is_multiple_of(scale) {
        return Err(format!("{text:?} is not a whole number of bytes"));
    }
    let bytes = digits.checked_mul(unit).and_then(|scaled| isize::try_from(scaled / scale).ok());
    bytes.map(isize::unsigned_abs).ok_or_else(|| format!("{text:?} is too large"))
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for (text, bytes) in [
            ("0", 0),
            ("8", 8),
            ("8B", 8),
            ("64K", 64 << 10),
            ("1M", 1 << 20),
            ("1MiB", 1 << 20),
            (" 2 mb ", 2 << 20),
            ("1g", 1 << 30),
            ("1.5k", 1536),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused_and_quoted() {
        for text in ["", "K", "-1", "1.5", "1X", "1e3", "1.2.3M", "1K5", "99999999999T", "１"] {
            assert!(parse_size(text).unwrap_err().contains(&format!("{text:?}")), "{text}");
        }
    }
}
