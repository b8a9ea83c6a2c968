//! What was written against a release keeps working. Each folder here is one release, and is never edited.
//!
//! This binary compiles each release's Rust program, and checks its profile, dependencies and wire
//! bytes. `crates/cli/tests/releases.rs` runs its commands, and `test_releases.py` checks its Python names.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use allfold::Communicator;

macro_rules! releases {
    ($($name:ident),*) => {
        $(
            // The programs are only compiled. A later lint or deprecation is no break.
            #[allow(warnings, unsafe_code, clippy::all)]
            #[rustfmt::skip]
            mod $name;
        )*
        const RELEASES: &[&str] = &[$(stringify!($name)),*];
    };
}

releases!(d9c2a14);

const TESTS: &str = env!("CARGO_MANIFEST_DIR");

fn folder(release: &str) -> PathBuf {
    Path::new(TESTS).join("tests/releases").join(release)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    entries.map(|entry| entry.unwrap().path())
}

#[test]
fn the_folders_are_the_listed_releases() {
    let mut found: Vec<_> = entries(&folder("")).filter(|path| path.is_dir()).collect();
    let mut listed: Vec<_> = RELEASES.iter().copied().map(folder).collect();
    found.sort();
    listed.sort();
    assert_eq!(found, listed);
}

#[test]
fn their_profiles_open() {
    for release in RELEASES {
        let builder = Communicator::builder().profile(folder(release).join("tuned.profile"));
        builder.connect_local(1).unwrap_or_else(|error| panic!("release {release}: {error}"));
    }
}

/// A program that also depends on one of these crates itself needs the same types as allfold has.
#[test]
fn the_crates_in_their_api_keep_their_major_versions() {
    let lock = fs::read_to_string(Path::new(TESTS).join("../Cargo.lock")).unwrap();
    for release in RELEASES {
        for line in fs::read_to_string(folder(release).join("dependencies.txt")).unwrap().lines() {
            let (name, major) = line.split_once(' ').unwrap();
            let entry = format!("name = \"{name}\"\nversion = \"");
            let versions: Vec<_> = lock.split(&entry).skip(1).collect();
            let is_kept = matches!(versions[..], [only] if only.starts_with(&format!("{major}.")));
            assert!(is_kept, "release {release} has the types of {name} {major} in its API");
        }
    }
}

/// The golden bytes in `folder` by file name, and the lowest version on their first lines.
fn wire(folder: &Path) -> (BTreeMap<PathBuf, String>, u32) {
    let read = |path: PathBuf| (PathBuf::from(path.file_name().unwrap()), fs::read_to_string(path).unwrap());
    let files: BTreeMap<_, _> =
        entries(folder).filter(|path| path.extension() == Some("txt".as_ref())).map(read).collect();
    let version = |(name, text): (&PathBuf, &String)| {
        let number = text.lines().next().and_then(|line| line.strip_prefix("version ")?.parse().ok());
        number.unwrap_or_else(|| panic!("{name:?} in {folder:?} does not start with \"version N\""))
    };
    let version = files.iter().map(version).min().unwrap_or_else(|| panic!("{folder:?} is empty"));
    (files, version)
}

/// Ranks compare only the version at set-up, so one version must always mean the same bytes.
#[test]
fn the_wire_differs_from_theirs_only_with_a_higher_version() {
    let (files, version) = wire(&Path::new(TESTS).join("wire"));
    for release in RELEASES {
        let (released_files, released_version) = wire(&folder(release).join("wire"));
        assert!(
            version > released_version || files == released_files,
            "tests/wire differs from release {release}, so WIRE_VERSION must be above {released_version}"
        );
    }
}
