"""One fit over all the devices of several processes. Start it once for each process:

python examples/multi_host.py 127.0.0.1:23456 2 0 &
python examples/multi_host.py 127.0.0.1:23456 2 1

The arguments are the address of process 0, the number of processes, and this one's number.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxscore as js

address, count, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
# Without `coordinator_bind_address`, process 0 would listen on every interface.
jax.distributed.initialize(
    address, count, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(jax.devices(), ("rows",))


def gamma(params, x):
    return (params["shape"] - 1) * jnp.log(x) - params["rate"] * x


# Every process makes the same call, and moves only its own share of the rows to its devices.
data = np.random.default_rng(0).gamma(shape=3.0, scale=0.5, size=100_003)
result = js.fit(js.Hyvarinen(js.Positive()), gamma, {"shape": 1, "rate": 1}, data, mesh=mesh)
if number == 0:
    print(f"{jax.device_count()} devices in {count} processes")
    print(result.summary())
jax.distributed.shutdown()
