//! Compares messages with the bytes that are pinned for them in this folder, one file for each layer.
//!
//! Tests include it with `#[path]`. A file is `version N`, then a line `name: bytes` for each message.

/// Panics unless `pinned`, the text of a layer's file, has exactly this wire version and these messages.
#[track_caller]
pub fn assert_pinned(pinned: &str, version: u32, messages: &[(impl AsRef<str>, Vec<u8>)]) {
    let mut actual = format!("version {version}\n");
    for (name, bytes) in messages {
        let word = |word: &[u8]| word.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let words: Vec<String> = bytes.chunks(4).map(word).collect();
        actual += &format!("{}: {}\n", name.as_ref(), words.join(" "));
    }
    assert!(
        actual == pinned,
        "The wire differs from its file in tests/wire. If released bytes have changed, raise \
         WIRE_VERSION. Then pin this:\n{actual}"
    );
}
