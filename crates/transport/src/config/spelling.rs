//! Variables that look like allfold's, but that it does not read.

const PREFIX: &str = "ALLFOLD_";

/// What follows the prefix in every variable that allfold reads.
const SETTINGS: &str = "ADVERTISE ALGORITHM CUDA_DIRECT HOST INTERFACE LIVENESS LOG PORT PROFILE \
    REPLACE_GLOO REPRODUCIBLE SECRET TIMEOUT TRACE TRANSPORT WAITING_FILE WARN_AFTER";

/// A sentence for each such variable of this process, with the nearest name that is known.
pub fn unknown_variables() -> Vec<String> {
    let names = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let names =
        names.filter(|(name, value)| !is_from_kubernetes(&name.to_string_lossy(), &value.to_string_lossy()));
    let mut sentences: Vec<_> = names.filter_map(|(name, _)| complaint(name.to_str()?)).collect();
    sentences.sort();
    sentences
}

/// Kubernetes sets variables for each Service, whose name may start with `allfold`.
fn is_from_kubernetes(name: &str, value: &str) -> bool {
    let parts = ["_SERVICE_HOST", "_SERVICE_PORT", "_TCP_P", "_UDP_P", "_TCP_ADDR", "_UDP_ADDR"];
    value.contains("://") || parts.iter().any(|part| name.contains(part))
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
    fn the_variables_of_a_kubernetes_service_are_known() {
        assert!(is_from_kubernetes("ALLFOLD_JOB_PORT", "tcp://10.0.0.1:80"));
        for name in ["ALLFOLD_SERVICE_HOST", "ALLFOLD_PORT_80_TCP_PROTO", "ALLFOLD_JOB_PORT_80_UDP_ADDR"] {
            assert!(is_from_kubernetes(name, "1"), "{name}");
        }
        assert!(!is_from_kubernetes("ALLFOLD_TCP", "1"));
    }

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
