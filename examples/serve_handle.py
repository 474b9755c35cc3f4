"""Call vattn from another Ray Serve deployment. With `serve run examples/serve.yaml` running:

python examples/serve_handle.py
"""

import ray
from ray import serve

from vattn import SamplingParams


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Geographer:
    def __init__(self) -> None:
        self.llm = serve.get_app_handle("default")

    async def capital(self, country: str) -> str:
        question = [{"role": "user", "content": f"What is the capital of {country}?"}]
        (result,) = await self.llm.chat.remote(question, SamplingParams(temperature=0, max_tokens=20))
        return result.outputs[0].text


ray.init("auto")
geographer = serve.run(Geographer.bind(), name="geographer", route_prefix=None)
print(geographer.capital.remote("France").result())
serve.delete("geographer")
