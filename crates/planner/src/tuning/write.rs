//! A profile as text. Equal profiles have equal text.

use std::fmt;

use strum::IntoEnumIterator;

use super::{LINK_KEYS, Tuning, VERSION};
use crate::LinkClass;

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# An allfold profile. To use it, set ALLFOLD_PROFILE to its path on every rank.")?;
        writeln!(f, "version = {VERSION}\n\n[topology]")?;
        for (key, value) in self.cluster.entries() {
            value.map_or(Ok(()), |value| writeln!(f, "{key} = {value}"))?;
        }
        for class in LinkClass::iter() {
            writeln!(f, "\n[{class}]")?;
            for key in LINK_KEYS {
                writeln!(f, "{} = {}", key.name, (key.get)(self.profile.link(class)))?;
            }
        }
        writeln!(f, "\n[limits]\nscratch_bytes = {}", self.profile.scratch_bytes)?;
        for (collective, rules) in &self.rules {
            writeln!(f, "\n[{collective}]")?;
            for (bytes, form) in rules {
                writeln!(f, "from {bytes} = {}", form.map_or("auto".to_owned(), |form| form.to_string()))?;
            }
        }
        writeln!(f, "\n[end]")
    }
}
