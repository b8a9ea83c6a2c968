# An allfold profile. To use it, set ALLFOLD_PROFILE to its path on every rank.
version = 1

[topology]
hosts = 2
within_host = shared-memory
shared_cores = 0

[shared-memory]
latency_ns = 8740
overhead_ns = 3360
switch_ns = 1490
bytes_per_us = 156
reduce_bytes_per_us = 264
segment_bytes = 65536
lanes = 2

[network]
latency_ns = 25000
overhead_ns = 5000
switch_ns = 3000
bytes_per_us = 1250
reduce_bytes_per_us = 100000
segment_bytes = 262144
lanes = 8

[limits]
scratch_bytes = 16777216

[all-reduce]
from 128 = tree
from 512 = tree bulk
from 2048 = auto
from 32768 = circulant

[reduce]
from 0 = ring
from 128 = auto
from 512 = tree bulk
from 2048 = direct
from 8192 = tree bulk
from 32768 = tree

[reduce-scatter]
from 0 = circulant
from 32 = recursive-halving
from 128 = auto
from 512 = recursive-halving
from 2048 = auto
from 32768 = hierarchical

[broadcast]
from 0 = tree
from 128 = auto
from 32768 = tree bulk

[all-gather]
from 2048 = ring
from 8192 = hierarchical
from 32768 = auto

[all-gather-v]
from 2048 = ring
from 8192 = hierarchical
from 32768 = auto

[gather]
from 32768 = tree

[scatter]
from 32768 = tree

[all-to-all]
from 32 = pairwise
from 2048 = auto

[end]
