//! Reads a profile, also as people and their editors have left it.

use std::{
    collections::HashSet,
    fs::File,
    io::Read,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    str::FromStr,
};

use allfold_algorithms::{Call, Collective, Counts, Method, Scaling};

use super::{Form, LINK_KEYS, Rules, Tuning, VERSION};
use crate::LinkClass;

/// Far more than any profile takes.
const MAX_BYTES: u64 = 1 << 20;
const MAX_RANKS: u64 = 1 << 20;
const SCRATCH_BYTES: RangeInclusive<u64> = 1 << 20..=1 << 31;

/// Why a profile's file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use the profile {path:?}: {fault}")]
pub struct ProfileError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub fault: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Section {
    Start,
    Topology,
    Link(LinkClass),
    Limits,
    Rules(Collective),
    End,
}

impl Tuning {
    /// Reads the file at `path`.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is damaged or has a later version.
    pub fn load(path: &Path) -> Result<Self, ProfileError> {
        let mut bytes = Vec::new();
        let outcome = match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        {
            Err(error) => Err(error.to_string()),
            Ok(length) if length as u64 > MAX_BYTES => Err("it is too long to be a profile".to_owned()),
            Ok(_) => decode(&bytes).parse(),
        };
        outcome.map_err(|fault| ProfileError { path: path.to_owned(), fault })
    }

    fn set(&mut self, section: Section, key: &str, value: &str) -> Result<(), String> {
        let unknown = |known: &str| Err(format!("unknown key {key:?}; this section has {known}"));
        match (section, key) {
            (Section::Start, _) => return Err(format!("{key:?} is in no section")),
            (Section::Topology, "hosts") => self.cluster.hosts = Some(hosts(value)?),
            (Section::Topology, "within_host") => {
                let class = link_class(value).ok_or("within_host is shared-memory or network")?;
                self.cluster.within_host = Some(class);
            }
            (Section::Topology, "network") => self.cluster.network = Some(value.to_owned()),
            (Section::Topology, "shared_cores") => {
                self.cluster.shared_cores = Some(number(key, value, 0..=MAX_RANKS)? as usize);
            }
            (Section::Topology, _) => return unknown("hosts, within_host, network, shared_cores"),
            (Section::Link(class), _) => match LINK_KEYS.iter().find(|known| known.name == key) {
                Some(known) => {
                    (known.set)(self.profile.link_mut(class), number(key, value, known.range.clone())?)
                }
                None => return unknown(&Vec::from_iter(LINK_KEYS.iter().map(|key| key.name)).join(", ")),
            },
            (Section::Limits, "scratch_bytes") => {
                self.profile.scratch_bytes = number(key, value, SCRATCH_BYTES)? as usize;
            }
            (Section::Limits, _) => return unknown("scratch_bytes"),
            (Section::Rules(collective), _) => {
                let Some(size) = key.strip_prefix("from") else {
                    return unknown("keys such as \"from 4096\"");
                };
                let bytes = number("a size", size, 0..=u64::MAX)?;
                if self.rules_mut(collective).insert(bytes, form(collective, value)?).is_some() {
                    return Err(format!("from {bytes} is given twice"));
                }
            }
            (Section::End, _) => unreachable!("no line may follow [end]"),
        }
        Ok(())
    }

    /// Keeps the collectives in one order, so that the file's order makes no difference.
    fn rules_mut(&mut self, collective: Collective) -> &mut Rules {
        let place = self.rules.binary_search_by_key(&(collective as usize), |(known, _)| *known as usize);
        let index = place.unwrap_or_else(|index| {
            self.rules.insert(index, (collective, Rules::new()));
            index
        });
        &mut self.rules[index].1
    }
}

impl FromStr for Tuning {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = |line: &str| line.split(['#', ';']).next().unwrap_or_default().trim().to_lowercase();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let mut lines = text.split(['\n', '\r']).map(bare).zip(1..).filter(|(line, _)| !line.is_empty());
        check_version(&lines.next().ok_or("it is empty")?.0)?;

        let (mut tuning, mut section, mut seen) = (Self::default(), Section::Start, HashSet::new());
        let mut read = |line: &str| {
            if section == Section::End {
                return Err("there is more after [end]".to_owned());
            }
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                section = section_named(name.trim())?;
                return Ok(());
            }
            let (key, value) = entry(line).ok_or("expected \"key = value\" or \"[section]\"")?;
            tuning.set(section, &key, value)?;
            match seen.insert((section, key.clone())) {
                true => Ok(()),
                false => Err(format!("{key} is given twice")),
            }
        };
        lines
            .try_for_each(|(line, number)| read(&line).map_err(|fault| format!("line {number}: {fault}")))?;
        match section {
            Section::End => Ok(tuning),
            _ => Err("it is cut short: its last line must be [end]".to_owned()),
        }
    }
}

/// UTF-8, or the UTF-16 that Windows' tools write. Bytes that are neither can only pass in a comment.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
}

/// Comes before all else, since a later version may have any other lines.
fn check_version(line: &str) -> Result<(), String> {
    let Some((_, value)) = entry(line).filter(|(key, _)| key == "version") else {
        return Err(format!("it does not start with \"version = {VERSION}\", as an allfold profile does"));
    };
    match number("version", value, 1..=u64::MAX)? {
        ..=VERSION => Ok(()),
        later => Err(format!(
            "it has version {later}, and this allfold reads up to version {VERSION}; \
             upgrade allfold, or run `allfold tune` again"
        )),
    }
}

fn entry(line: &str) -> Option<(String, &str)> {
    let (key, value) = line.split_once('=')?;
    let key = key.trim();
    // In `from -1` it is a sign, which must not pass for a separator of digits.
    let key = if key.starts_with("from") { key.to_owned() } else { key.replace('-', "_") };
    Some((key, value.trim().trim_matches('"'))).filter(|(_, value)| !value.is_empty())
}

fn section_named(name: &str) -> Result<Section, String> {
    let other = || link_class(name).map(Section::Link).or(name.parse().ok().map(Section::Rules));
    match name {
        "topology" => Ok(Section::Topology),
        "limits" => Ok(Section::Limits),
        "end" => Ok(Section::End),
        _ => other().ok_or_else(|| {
            format!("unknown section {name:?}; there are topology, shared-memory, network, limits, the collectives and end")
        }),
    }
}

fn link_class(name: &str) -> Option<LinkClass> {
    name.replace(['_', ' '], "-").parse().ok()
}

fn number(what: &str, text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    let text = text.trim();
    text.replace('_', "").parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        let (least, most) = range.into_inner();
        let upper = if most == u64::MAX { String::new() } else { format!(" to {most}") };
        format!("{what} must be a whole number from {least}{upper}, not {text:?}")
    })
}

/// `8 x 3, 2` is three hosts of eight ranks and one of two.
fn hosts(list: &str) -> Result<Vec<usize>, String> {
    let (mut hosts, mut total) = (Vec::new(), 0);
    for run in list.split(',') {
        let (ranks, count) = run.split_once('x').unwrap_or((run, "1"));
        let ranks = number("a host's ranks", ranks, 1..=MAX_RANKS)?;
        let count = number("a number of hosts", count, 1..=MAX_RANKS)?;
        total += ranks * count;
        if total > MAX_RANKS {
            return Err(format!("hosts lists more than {MAX_RANKS} ranks"));
        }
        hosts.resize(hosts.len() + count as usize, ranks as usize);
    }
    hosts.sort_unstable_by(|a, b| b.cmp(a));
    Ok(hosts)
}

fn form(collective: Collective, text: &str) -> Result<Option<Form>, String> {
    if text == "auto" {
        return Ok(None);
    }
    let (name, bulk) = text.strip_suffix("bulk").map_or((text, false), |name| (name, true));
    let algorithm = name.trim().parse().map_err(|error| format!("{error}"))?;
    let (counts, scaling) = (Counts::Equal(0), Scaling::Never);
    let call = Call { collective, counts, root: 0, in_place: true, scaling, reproducible: false };
    match (Method { algorithm, bulk, channels: 1 }).validated(&call, &[0, 0]) {
        Ok(method) if method.bulk == bulk => Ok(Some(method.into())),
        Ok(_) => Err(format!("{algorithm} has no bulk form for {collective}")),
        Err(error) => Err(error.to_string()),
    }
}
