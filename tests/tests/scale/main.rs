//! Many ranks, and many calls in flight. With `--nocapture` the tests print what they cost.

mod many_calls;
mod many_ranks;
