import json, zipfile
import jax, numpy as np

archive = zipfile.ZipFile("policy.zip")
about = json.loads(archive.read("about.json"))
policy = jax.jit(jax.export.deserialize(bytearray(archive.read("policy.jaxexport"))).call)

memory = np.zeros((5, about["memory_size"]), np.uint32)  # five environments
action, memory, extras = policy(np.zeros((5, 3), np.float32), memory)
