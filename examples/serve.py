"""Serve a Wan pipeline over HTTP, with every request split over all ranks.

    torchrun --nproc-per-node 4 examples/serve.py --cfg-degree 2
    curl localhost:8000/render --json '{"prompt": "A red fox in the snow"}' -o fox.npy

The answer is the frames as a NumPy array. A client that hangs up cancels its request.
"""

import argparse
import asyncio
import io
import threading

import numpy as np
import torch
import uvicorn
from diffusers import WanPipeline
from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field

import seqweave as sw


class Order(BaseModel, extra="forbid"):
    prompt: str = Field(max_length=10_000)
    height: int = Field(480, gt=0, le=2048)
    width: int = Field(832, gt=0, le=2048)
    num_frames: int = Field(81, gt=0, le=1025)
    num_inference_steps: int = Field(50, gt=0, le=1000)
    guidance_scale: float = Field(5.0, ge=0, le=100)
    seed: int = Field(0, ge=0, lt=2**63)


class CancelledError(Exception):
    pass


def render(pipeline, order, cancelled):
    def after_step(pipeline, step, timestep, tensors):  # on the first rank alone
        if cancelled.is_set():
            raise CancelledError
        return {}

    frames = pipeline(
        **order.model_dump(exclude={"seed"}),
        generator=torch.Generator().manual_seed(order.seed),
        callback_on_step_end=after_step,
    ).frames[0]
    np.save(content := io.BytesIO(), (frames * 255).round().astype(np.uint8))
    return content.getvalue()


def application(pipeline):
    app = FastAPI()

    @app.post("/render")
    async def post(order: Order, request: Request):
        cancelled = threading.Event()
        work = asyncio.ensure_future(asyncio.to_thread(render, pipeline, order, cancelled))
        while not (await asyncio.wait([work], timeout=0.05))[0]:
            if await request.is_disconnected():
                cancelled.set()
        try:
            return Response(work.result(), media_type="application/octet-stream")
        except CancelledError:
            return Response(status_code=499)
        except ValueError as error:  # the pipeline's own checks
            raise HTTPException(400, str(error)) from error

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--cfg-degree", type=int, default=1, choices=(1, 2))
    given = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True)
    pipeline = WanPipeline.from_pretrained(given.model, dtype=torch.bfloat16 if device else None)
    sw.enable_parallelism(pipeline, components="all", cfg_degree=given.cfg_degree)
    pipeline.to(device.type if device else "cpu").set_progress_bar_config(disable=True)
    with sw.serve(pipeline) as remote:
        if remote is not None:
            uvicorn.run(application(remote), host="127.0.0.1", port=given.port, log_level="warning")


if __name__ == "__main__":
    main()
