"""Rollouts from a stock `vllm serve` on other devices, as scripts/vllm_serve.sh starts it.

Weights travel as files under the output folder, which the server must see at the same path.
"""

import json
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

WEIGHTS = "server-weights"
KEY_ENV = "VLLM_API_KEY"


class ServerEngine(Engine):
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
        """Every request here is safe to repeat."""
        try:
            with named_failures(self.client, KEY_ENV):
                return read(json.loads(self.client.post(route, body=body, cast_to=str) or "null"))
        except CallFailed as failure:
            advice = "Start it with scripts/vllm_serve.sh, then --resume"
            raise UserError(f"{self.name} failed on {route} ({failure}). {advice}") from None

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        def group(prompt: Prompt) -> list[Sample]:
            body = {
                "token_ids": prompt.unexpanded_ids,
                "content_parts": [{"type": "image_url", "url": data_url(image.pil)} for image in prompt.images],
                "sampling_params": sampling_parameters(sampling, self.policy.encoder.stop_ids),
                "return_token_ids": True,
            }
            return self._post("/inference/v1/generate", body, lambda answer: read(prompt, answer))

        def read(prompt: Prompt, answer: Any) -> list[Sample]:
            check_prompt(prompt, answer["prompt_token_ids"])
            return [
                self.sample(prompt, choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]])
                for choice in sorted(answer["choices"], key=lambda choice: choice["index"])
            ]

        with ThreadPoolExecutor(max(1, self.args.rollout_batch_size // sampling.n)) as pool:
            return [sample for samples in pool.map(group, prompts) for sample in samples]

    def load_weights(self, policy: Policy) -> None:
        self.policy = policy
        folder = Path(self.args.output_dir).resolve() / WEIGHTS

        def reload() -> None:
            self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            if not self._post("/reset_prefix_cache", read=lambda reply: reply["success"]):
                raise UserError("the vLLM server could not reset its prefix cache: is another client using it?")
            self._post("/reset_encoder_cache")

        try:
            save_model(self.policy, folder, dtype=self.policy.dtype)
            self.policy.world.on_main(reload)
        finally:
            if self.policy.world.is_main:
                shutil.rmtree(folder, ignore_errors=True)
