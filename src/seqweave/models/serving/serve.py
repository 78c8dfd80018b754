"""A loop over the ranks' own process group, in which the others repeat the first rank's calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from seqweave import scope
from seqweave.comm import steps
from seqweave.comm.announcer import Announcer
from seqweave.context import ContextParallel
from seqweave.errors import CommunicationError, RankMismatchError
from seqweave.integrations.diffusers import pipelines
from seqweave.models import messages
from seqweave.models.generators import Generators
from seqweave.models.model_steps import request
from seqweave.models.route import contexts_in
from seqweave.models.serving.callbacks import Callback, CallbackEffects, Outline
from seqweave.models.serving.stand_in import Path, StandIn, path_of, resolve
from seqweave.nested import leaves, map_leaves
from seqweave.sharded.redistribute import full_tensors

# A message's first byte.
_REQUEST, _RESULT, _ERROR, _STOP, _INTERRUPT = (bytes([n]) for n in range(5))
_RUNS = "__call__", "forward", "generate"  # the methods whose callables are callbacks


@contextlib.contextmanager
def serve(target: Any) -> Iterator[Any]:
    """Let the first rank call a parallel pipeline or model as it would on one device.

    All ranks enter the block. The others stay inside `serve`, where they repeat each call, until
    the first leaves it. They may wait for any time.

    Args:
        target: A diffusers pipeline or a module, on which `enable_parallelism` has been called.

    Returns:
        A context manager. It gives the first rank, at once, a stand-in for `target`, whose calls
        and assignments run on all ranks, one at a time. So do those of its parts. Arguments are
        pickled, apart from callbacks and streamers, which run on the first rank alone. It gives
        the other ranks `None`.

    Raises:
        ValueError: `target` is not parallel, or its context has `check=False`.
        CommunicationError: A rank has died.
    """
    is_module = isinstance(target, nn.Module)
    contexts = contexts_in(target.modules() if is_module else pipelines.parallel_parts(target))
    if not contexts or not all(each.check for each in contexts):
        raise ValueError("serve takes what enable_parallelism has been called on, with check=True")
    if contexts[0].size == 1:
        yield target
        return
    server = _Server(target, contexts)
    if contexts[0].rank:
        server.follow()
        yield None
        return
    ending = _STOP
    try:
        with server.attended(False):
            yield StandIn(server)
    except KeyboardInterrupt:
        ending = _INTERRUPT
        raise
    finally:
        server.stop(ending)


class _Server:
    def __init__(self, target: Any, contexts: Sequence[ContextParallel]) -> None:
        self.target, self.contexts, self.group = target, contexts, contexts[0]._cp_group
        self.channels = [channel for each in contexts if (channel := each._cp_group.peers)]
        self.group.agree({"operation": "seqweave.serve"}, None)
        self.announcer = Announcer(self.group.transport)
        self.lock, self.has_stopped = threading.RLock(), False

    @contextlib.contextmanager
    def attended(self, is_attended: bool) -> Iterator[None]:
        before = self.channels[0].is_unattended
        for each in self.channels:
            each.is_unattended = not is_attended
        try:
            yield
        finally:
            for each in self.channels:
                each.is_unattended = before

    def stop(self, ending: bytes) -> None:
        with self.lock, contextlib.suppress(CommunicationError):  # the others have heard of that
            self.has_stopped = True
            self.announcer.send(ending)

    def lead(self, path: Path, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        callbacks: list[Any] = []

        def outlined(value: Any) -> Any:
            if path_of(value) is not None or not messages.is_callback(value):
                return value
            callbacks.append(value)
            return Callback(
                Outline.of(value, len(callbacks) - 1), partial(self._use, callbacks, given)
            )

        given = leaves((args, kwargs))
        if method == "__call__" and (not path or path[-1] in _RUNS):
            args, kwargs = map_leaves((args, kwargs), outlined)
        with self.lock, self.attended(True):
            if self.has_stopped:
                raise ValueError("the block of seqweave.serve has ended")
            for each in self.channels:
                each.check_alive()
            message = path, method, args, kwargs, _modes()
            self.announcer.send(_REQUEST + messages.dumps(message, self._name_of))
            with request(self.contexts):
                return self._run(*map_leaves(message, self._real))

    def follow(self) -> bytes:
        """Repeat the first rank's requests, until it says something else."""
        while (message := self.announcer.receive()).startswith(_REQUEST):
            given: list[Any] = []
            try:
                with request(self.contexts):
                    own = messages.loads(message[1:], partial(self._named, given))
                    given += leaves(own[2:4])
                    self._run(*own)
            except CommunicationError:
                self.announcer.channel.abandon("a request failed for good")
                raise
            except Exception:  # the first rank raises it, or one that names it
                pass
            own = given = []  # nothing of a request stays while the ranks are idle
        if message == _INTERRUPT:
            raise KeyboardInterrupt
        return message

    def _run(self, path: Path, method: str, args: Any, kwargs: Any, modes: Any) -> Any:
        Generators().adopt_first(self.group)
        with _in_modes(*modes):
            result = getattr(resolve(self.target, path), method)(*args, **kwargs)
            result = full_tensors(result)  # which the first rank alone could not gather
        self.group.agree({"operation": "the end of a request"}, None)
        return result

    def _use(
        self, callbacks: list[Any], given: list[Any], number: int, name: str, args: Any, kwargs: Any
    ) -> Any:
        """Call a callback's method, or with no `args` read its attribute."""
        args, kwargs = full_tensors((args, kwargs))
        effects = CallbackEffects(self.target, args, kwargs)
        self.group.agree({"operation": "a callback", "callback": (number, name)}, None, [0])
        try:
            if self.group.rank:
                result = self._hear(effects)
            else:
                result = self._tell(effects, callbacks[number], name, args, kwargs)
        finally:
            for each in self.channels:  # a request that it made may have failed
                steps.begin_epoch(each)
        Generators(given).adopt_first(self.group)
        return result

    def _tell(
        self, effects: CallbackEffects, callback: Any, name: str, args: Any, kwargs: Any
    ) -> Any:
        def name_of(value: Any) -> Any:
            path = effects.name_of(value)
            return self._name_of(value) if path is None else ("argument", path)

        try:
            effects.mark()
            with self.attended(False):
                result = getattr(callback, name)
                if args is not None:
                    own = [StandIn(self) if each is self.target else each for each in args]
                    result = result(*own, **kwargs)
            message = _RESULT + messages.dumps((result, effects.changes()), name_of)
        except BaseException as error:
            self.announcer.send(_ERROR + type(error).__name__.encode())
            raise
        self.announcer.send(message)
        return result

    def _hear(self, effects: CallbackEffects) -> Any:
        def named(name: Any) -> Any:
            return effects.known[name[1]] if name[0] == "argument" else self._named([], name)

        if (message := self.follow()) == _ERROR + b"AttributeError":  # as `hasattr` expects
            raise AttributeError("the callback has no such attribute")
        if not message.startswith(_RESULT):
            raise RankMismatchError(f"a callback raised {message[1:].decode()} on the first rank")
        result, changes = messages.loads(message[1:], named)
        effects.apply(changes)
        return result

    def _name_of(self, value: Any) -> Any:
        if type(value) is Callback:
            return "callback", value._outline
        path = () if value is self.target else path_of(value)
        return None if path is None else ("part", path)

    def _named(self, given: list[Any], name: Any) -> Any:
        if name[0] == "part":
            return resolve(self.target, name[1])
        return Callback(name[1], partial(self._use, [], given))

    def _real(self, value: Any) -> Any:
        return value if (path := path_of(value)) is None else resolve(self.target, path)


def _modes() -> tuple[Any, ...]:
    """The caller's, which belong to its thread."""
    devices = {"cpu", (torch.accelerator.current_accelerator() or torch.device("cpu")).type}
    casts = {
        each: torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)
    }
    gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return gradients, inference, casts, scope.state.scope.backend


@contextlib.contextmanager
def _in_modes(gradients: bool, inference: bool, casts: Any, backend: str) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(inference))
        modes.enter_context(torch.set_grad_enabled(gradients))
        modes.enter_context(scope.attention_backend(backend))
        for device, dtype in casts.items():
            modes.enter_context(torch.autocast(device, dtype))
        yield
