import json
import os
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote
def look_around():
    return os.environ["NODE_RANK"], os.path.exists("ray_driver.py")


def ask_every_node():
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
    return sorted(ray.get([look_around.options(scheduling_strategy=place).remote() for place in places]))


ray.init(*sys.argv[1:])
print("resources", json.dumps(ray.cluster_resources()))
print("before", ask_every_node(), "at", ray.get_runtime_context().gcs_address)
while not os.path.exists("go"):
    time.sleep(0.05)
print("after", ask_every_node())
