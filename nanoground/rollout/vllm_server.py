"""Rollouts from a stock `vllm serve` on other devices, as scripts/vllm_serve.sh starts it.

Weights travel as files under the output folder, which the server must see at the same path.
"""

import json
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from nanoground.data.images import data_url
from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.saving import save_model
from nanoground.parser import Args
from nanoground.rewards.endpoints import CallFailed, named_failures, openai_client
from nanoground.rollout.engine import Engine, check_prompt
from nanoground.rollout.vllm_engine import sampling_parameters

WEIGHTS = "server-weights"  # the folder through which they travel
KEY_ENV = "VLLM_API_KEY"


class ServerEngine(Engine):
    """The engine that samples from a vLLM server, at --vllm_server_base_url."""

    def __init__(self, policy: Policy, args: Args):
        super().__init__(policy)
        self.args = args
        url = re.sub(r"/v1/?$", "", args.vllm_server_base_url)  # none of the routes used here is below it
        self.client = openai_client(
            url, "--vllm_server_base_url", KEY_ENV, args.vllm_server_timeout, args.vllm_server_retries
        )
        self.name = f"the vLLM server at {self.client.base_url.netloc.decode()}"
        policy.world.on_main(self._wait_until_up)
        self.load_weights(policy)

    def _wait_until_up(self) -> None:
        """Returns once the server answers. It raises a UserError after --vllm_server_timeout, or at a refusal."""
        print(f"waiting for {self.name}", flush=True)
        deadline = time.monotonic() + self.args.vllm_server_timeout
        while True:
            try:
                with named_failures(self.client, KEY_ENV):
                    self.client.get("/health", cast_to=str, options={"timeout": 5, "max_retries": 0})
                return
            except CallFailed as failure:
                if failure.refused or time.monotonic() >= deadline:
                    raise UserError(
                        f"{self.name} is not up ({failure}).\n"
                        "Start it with scripts/vllm_serve.sh, and give its address as --vllm_server_base_url."
                    ) from None
            time.sleep(1)

    def _post(self, route: str, body: Any = None, read: Callable[[Any], Any] = lambda reply: reply) -> Any:
        """Posts `body` to a route of the server, and returns what `read` makes of the JSON reply.

        A failed request is sent again, which is safe for every route here. This raises a UserError if the request
        still fails, or if the reply lacks what `read` looks for.
        """
        try:
            with named_failures(self.client, KEY_ENV):
                text = self.client.post(route, body=body, cast_to=str)
                return read(json.loads(text) if text else None)
        except CallFailed as failure:
            advice = "Start it with scripts/vllm_serve.sh, then --resume"
            raise UserError(f"{self.name} failed on {route} ({failure}). {advice}") from None

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        """Returns `sampling.n` completions of each prompt, prompt after prompt."""
        requests_in_flight = max(1, self.args.rollout_batch_size // sampling.n)
        with ThreadPoolExecutor(requests_in_flight) as pool:
            groups = pool.map(partial(self._generate_group, sampling=sampling), prompts)
            return [sample for group in groups for sample in group]

    def _generate_group(self, prompt: Prompt, sampling: Sampling) -> list[Sample]:
        """Asks the server for one prompt's completions, in one request."""
        body = {
            "token_ids": prompt.unexpanded_ids,
            "content_parts": [{"type": "image_url", "url": data_url(image.pil)} for image in prompt.images],
            "sampling_params": sampling_parameters(sampling, self.policy.encoder.stop_ids),
            "return_token_ids": True,
        }
        return self._post("/inference/v1/generate", body, read=partial(self._read_samples, prompt))

    def _read_samples(self, prompt: Prompt, reply: Any) -> list[Sample]:
        """Returns the samples in the server's reply, after checking that it built the same prompt as the trainer."""
        check_prompt(prompt, reply["prompt_token_ids"])
        samples = []
        for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
            ids = choice["token_ids"]
            logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
            samples.append(self.sample(prompt, ids, logprobs))
        return samples

    def load_weights(self, policy: Policy) -> None:
        """Saves the policy's current weights under the output folder, has the server load them, and deletes them."""
        self.policy = policy
        folder = Path(self.args.output_dir).resolve() / WEIGHTS
        try:
            save_model(policy, folder, dtype=policy.dtype)
            policy.world.on_main(lambda: self._reload(folder))
        finally:
            if policy.world.is_main:
                shutil.rmtree(folder, ignore_errors=True)

    def _reload(self, folder: Path) -> None:
        """Has the server load the weights in `folder`, and clear what it cached with the old ones."""
        self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if not self._post("/reset_prefix_cache", read=lambda reply: reply["success"]):
            raise UserError("the vLLM server could not reset its prefix cache: is another client using it?")
        self._post("/reset_encoder_cache")
