"""Rollouts from a stock `vllm serve` on other devices, as scripts/vllm_serve.sh starts it.

Weights travel as files under the output folder, which the server must see at the same path.
"""

import base64
import io
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nanoground.errors import UserError, warn
from nanoground.flags import Args
from nanoground.model.policy import Policy
from nanoground.model.samples import EncodedImage, Prompt, Sample, Sampling
from nanoground.model.saving import save_model
from nanoground.rewards.endpoints import HTML_PAGE, CallFailed, Endpoint, split_url
from nanoground.rollout.engine import Engine, check_prompt
from nanoground.rollout.vllm_engine import sampling_parameters

WEIGHTS = "server-weights"


class ServerEngine(Engine):
    def __init__(self, policy: Policy, args: Args):
        super().__init__(policy)
        self.args = args
        url = split_url(args.vllm_server_base_url, "--vllm_server_base_url")
        # OpenAI's clients are given the URL with /v1. None of the routes used here is below it.
        self.url = url._replace(path=url.path.rstrip("/").removesuffix("/v1")).geturl()
        self.endpoint = Endpoint("--rollout vllm-server", "VLLM_API_KEY", follow_redirects=True)
        policy.world.on_main(self._wait_until_up)
        self.load_weights(policy)

    def _wait_until_up(self) -> None:
        print(f"waiting for the vLLM server at {self.url}", flush=True)
        deadline = time.monotonic() + self.args.vllm_server_timeout
        causes = {"ConnectionError"}  # which is how a server that is still starting looks
        while True:
            try:
                return self.endpoint.call("GET", f"{self.url}/health", None, lambda reply: None, timeout=5)
            except CallFailed as failure:
                if failure.status == 200 and HTML_PAGE not in str(failure):
                    return  # a router in front of vLLM may say "OK"
                if failure.refused or failure.status == 200:
                    raise UserError(
                        f"{self.url}/health did not answer as a vLLM server does ({failure}).\n"
                        "--vllm_server_base_url is where scripts/vllm_serve.sh listens."
                    ) from None
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"no vLLM server answered at {self.url} ({failure}); start one with scripts/vllm_serve.sh"
                    ) from None
                if str(failure) not in causes:
                    causes.add(str(failure))
                    warn(f"the vLLM server is not up yet ({failure})")
            time.sleep(1)

    def _post(self, route: str, body: Any = None, read: Callable[[Any], Any] = lambda reply: reply) -> Any:
        """Every request here is safe to repeat."""
        try:
            return self.endpoint.post(
                self.url + route,
                body,
                read,
                self.args.vllm_server_timeout,
                self.args.vllm_server_retries,
                first_wait=2.0,
                before_retry=lambda failure: warn(f"the vLLM server failed on {route} ({failure})"),
            )
        except CallFailed as failure:
            if not failure.refused:
                raise UserError(
                    f"the vLLM server at {self.url} is not answering ({failure}). Start it again, then --resume"
                ) from None
            advice = "" if failure.status in (401, 403, 407) else "; scripts/vllm_serve.sh starts it rightly"
            raise UserError(f"the vLLM server refused {route} ({failure}){advice}") from None

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        def group(prompt: Prompt) -> list[Sample]:
            body = {
                "token_ids": prompt.unexpanded_ids,
                "content_parts": [{"type": "image_url", "url": _data_url(image)} for image in prompt.images],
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


def _data_url(image: EncodedImage) -> str:
    assert image.pil
    png = io.BytesIO()
    image.pil.save(png, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
