# Every later release must read this file as it stands. Never edit it.
version = 1

[topology]
hosts = 4 x 2, 3
within_host = shared-memory
network = quic
shared_cores = 2

[shared-memory]
latency_ns = 410
overhead_ns = 85
switch_ns = 1300
bytes_per_us = 9000
reduce_bytes_per_us = 61000
segment_bytes = 65536
lanes = 2

[network]
latency_ns = 31000
overhead_ns = 4200
switch_ns = 2800
bytes_per_us = 1100
reduce_bytes_per_us = 58000
segment_bytes = 262144
lanes = 4

[limits]
scratch_bytes = 8388608

[all-reduce]
from 512 = pairwise
from 8192 = auto
from 2097152 = tree bulk

[barrier]
from 0 = dissemination

[end]
