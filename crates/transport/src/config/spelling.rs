//! Variables that look like allfold's, but that it does not read.

const PREFIX: &str = "ALLFOLD_";

/// What follows the prefix in every variable that allfold reads.
const SETTINGS: &str = "ADVERTISE ALGORITHM CUDA_DIRECT HOST INTERFACE LIVENESS LOG PORT PROFILE \
    REPRODUCIBLE SECRET TIMEOUT TRANSPORT";

/// A sentence for each such variable of this process, with the nearest name that is known.
pub fn unknown_variables() -> Vec<String> {
    let names = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let mut sentences: Vec<_> = names.filter_map(|(name, _)| complaint(name.to_str()?)).collect();
    sentences.sort();
    sentences
}

fn complaint(name: &str) -> Option<String> {
    let upper_case = name.to_ascii_uppercase();
    // The test suite's own variables start with `ALLFOLD_TEST_`.
    let rest = upper_case.strip_prefix(PREFIX).filter(|rest| !rest.starts_with("TEST_"))?;
    let nearest = SETTINGS.split(' ').min_by_key(|known| strsim::osa_distance(known, rest))?;
    let nearest = format!("{PREFIX}{nearest}");
    (name != nearest).then(|| format!("{name} is no setting, and is ignored; the nearest is {nearest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_name_is_suggested() {
        for (name, nearest) in [
            ("ALLFOLD_REPRODUCABLE", "ALLFOLD_REPRODUCIBLE"),
            ("ALLFOLD_TIME_OUT", "ALLFOLD_TIMEOUT"),
            ("ALLFOLD_PROT", "ALLFOLD_PORT"),
            ("allfold_secret", "ALLFOLD_SECRET"),
        ] {
            assert!(complaint(name).unwrap().ends_with(nearest), "{name}");
        }
        for name in ["ALLFOLD_TIMEOUT", "ALLFOLD_TEST_ROLE", "ALLFOLD", "PATH"] {
            assert_eq!(complaint(name), None);
        }
    }
}
