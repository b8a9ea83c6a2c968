//! Tables of text, for a terminal or a page.

use std::io::Write;

use tabwriter::TabWriter;

pub struct Table {
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// With aligned columns. A job's own words cannot move the cursor.
    pub fn to_text(&self) -> String {
        let cell = |text: &String| text.replace(char::is_control, "\u{fffd}");
        let rows = self.rows.iter().map(|row| Vec::from_iter(row.iter().map(cell)).join("\t"));
        let mut writer = TabWriter::new(Vec::new());
        for line in [self.header.join("\t")].into_iter().chain(rows) {
            writeln!(writer, "{}", line.trim_end()).expect("memory takes all");
        }
        String::from_utf8(writer.into_inner().expect("memory takes all")).expect("it was given text")
    }
}

/// Such as `1.5 MiB`.
pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().iec().to_string()
}

/// `1 host` or `2 hosts`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
