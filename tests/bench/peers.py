"""ckptd and the other ways to save a state, behind one interface. All are lossless, sync to
disk, and may use every core. Each loads as a restarted job would: into new memory, with nothing
kept from its saves."""

import contextlib
import mmap
import os
import pickle
import shutil
import warnings

import ckptd
import ml_dtypes
import moonclip
import orbax.checkpoint as ocp
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch_checkpointing
from fastsafetensors import fastsafe_open
from measure import CORES, MIB, files_under, fsync
from runai_model_streamer import SafetensorsStreamer
from tensorizer import TensorDeserializer, TensorSerializer
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from workloads import state_bytes
from zipnn import ZipNN

warnings.filterwarnings("ignore", "torch.distributed is disabled")


def touched(state):
    """Of a file that is only mapped, nothing is read until each page is touched."""
    for tensor in state.values():
        tensor.view(-1)[:: mmap.PAGESIZE // tensor.itemsize].sum()
    return state


class Peer:
    """save(step, state) returns once the state may change, and wait() once it is durable."""

    only_loads = False  # it reads another peer's format

    def __init__(self, bench):
        self.folder = bench.folder / type(self).__name__
        self.folder.mkdir()

    def path(self, step):
        return self.folder / str(step)

    def wait(self):
        pass

    def drop(self, step):
        """Frees an older step's space, between timings."""
        self.path(step).unlink()

    def close(self):
        """Ends saving; loads come after."""

    def sync(self, step):
        fsync(self.path(step))
        fsync(self.folder)


class Ckptd(Peer):
    name = "ckptd"

    def __init__(self, bench, run="bench", **options):
        self.daemon, self.folder, self.run_name = bench.daemon, bench.daemon.path, run
        self.run = ckptd.Run(run, **options)

    def save(self, step, state):
        self.run.save(step, state)

    def wait(self):
        self.run.wait()

    def load(self, step):
        with ckptd.Run(self.run_name) as run:
            return run.load(step)

    def drop(self, step):
        # Left to itself, the daemon would do this during the next peer's turn.
        self.daemon.ckpt("rm", f"{self.run_name}@{step}")
        self.daemon.ckpt("gc")

    def close(self):
        self.run.close()


class TorchSave(Peer):
    name = "torch.save"

    def save(self, step, state):
        torch.save(state, self.path(step))
        self.unsynced = step

    def wait(self):
        self.sync(self.unsynced)

    def load(self, step):
        return torch.load(self.path(step))


class Safetensors(TorchSave):
    name = "safetensors"

    def save(self, step, state):
        safetensors.torch.save_file(state, self.path(step))
        self.unsynced = step

    def load(self, step):
        return touched(safetensors.torch.load_file(self.path(step)))


class Fastsafetensors(Safetensors):
    name, only_loads = "fastsafetensors", True

    def load(self, step):
        with fastsafe_open(str(self.path(step)), nogds=True) as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - not a dict


class ModelStreamer(Safetensors):
    name, only_loads = "Run:ai Model Streamer", True

    def path(self, step):
        return self.folder / f"{step}.safetensors"

    def load(self, step):
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(self.path(step)))
            return dict(streamer.get_tensors())


class Tensorizer(TorchSave):
    name = "tensorizer"

    def save(self, step, state):
        serializer = TensorSerializer(self.path(step))
        serializer.write_state_dict(state)
        serializer.close()
        self.unsynced = step

    def load(self, step):
        with TensorDeserializer(self.path(step), device="cpu", num_readers=CORES) as file:
            return dict(file)


class TorchCheckpointing(Peer):
    """The state may change once its lock can be taken, which waits for the copy."""

    name = "torch-checkpointing"

    def __init__(self, bench):
        super().__init__(bench)
        # By default it writes with O_DIRECT and without alignment, which ext4 refuses.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = torch_checkpointing.CheckpointManager.Config(storage_config=storage).build()

    def save(self, step, state):
        self.unsynced, self.future = step, self.manager.save(str(self.path(step)), {"state": state})
        with self.manager.lock():
            pass

    def wait(self):
        self.future.result()
        for file in files_under(self.path(self.unsynced)):
            fsync(file)
        self.sync(self.unsynced)

    def load(self, step):
        manager = torch_checkpointing.CheckpointManager.Config.with_sync_save().build()
        with contextlib.closing(manager):
            return touched(manager.load(self.path(step), into={"state": None})["state"])

    def drop(self, step):
        shutil.rmtree(self.path(step))

    def close(self):
        self.manager.close()


class Dcp(Peer):
    name = "DCP async_save"

    def __init__(self, bench):
        super().__init__(bench)
        self.stager = BlockingAsyncStager(cache_staged_state_dict=True)

    def save(self, step, state):
        # Its fastest stager reuses its buffers, but makes them itself only where there is a GPU.
        if self.stager.state_dict_cache is None:
            self.stager.state_dict_cache = {key: torch.empty_like(t) for key, t in state.items()}
        writer = dcp.FileSystemWriter(self.path(step), thread_count=CORES)
        self.future = dcp.async_save(state, storage_writer=writer, async_stager=self.stager)
        self.like = state

    def wait(self):
        self.future.result()

    def load(self, step):
        state = {key: torch.empty_like(tensor) for key, tensor in self.like.items()}
        dcp.load(state, checkpoint_id=self.path(step))
        return state

    def drop(self, step):
        shutil.rmtree(self.path(step))

    def close(self):
        self.stager = None


class Orbax(Peer):
    """Gets NumPy views of the tensors, so that no conversion is timed."""

    name = "Orbax"

    def __init__(self, bench):
        super().__init__(bench)
        self.manager = ocp.CheckpointManager(self.folder)

    @staticmethod
    def to_numpy(tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    @staticmethod
    def to_torch(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array)

    def save(self, step, state):
        self.like = {key: self.to_numpy(tensor) for key, tensor in state.items()}
        self.manager.save(step, args=ocp.args.StandardSave(self.like))

    def wait(self):
        self.manager.wait_until_finished()

    def load(self, step):
        with ocp.CheckpointManager(self.folder) as manager:
            tree = manager.restore(step, args=ocp.args.StandardRestore(self.like))
        return {key: self.to_torch(array) for key, array in tree.items()}

    def drop(self, step):
        self.manager.delete(step)

    def close(self):
        self.manager.close()


class Moonclip(Peer):
    name = "moonclip"

    def __init__(self, bench):
        super().__init__(bench)
        self.manager, self.snapshots = moonclip.CheckpointManager(str(self.folder)), {}

    def save(self, step, state):
        self.snapshots[step] = self.manager.save(step, extra={"state": state})

    def wait(self):
        self.manager.flush()

    def load(self, step):
        manager = moonclip.CheckpointManager(str(self.folder))
        return manager.load(self.snapshots[step])["extra/state"]

    def drop(self, step):
        """Its later steps are deltas from earlier ones, and it does its own retention."""

    def close(self):
        self.manager = None


class Zipnn(Peer):
    """A codec, so this frames it: a file has each tensor's key, type, shape and coded bytes."""

    name = "ZipNN"

    def bases(self, step):
        return {}

    def codec(self, dtype, base):
        name = str(dtype).removeprefix("torch.")
        return ZipNN(bytearray_dtype=name, delta_compressed_type="byte" if base else 0)

    def save(self, step, state):
        bases = self.bases(step)
        with open(self.path(step), "wb") as file:
            for key, tensor in state.items():
                # It rearranges the bits of its input in place, so it must be given a copy.
                plain, base = bytearray(tensor.view(torch.uint8).numpy().data), bases.get(key)
                coded = self.codec(tensor.dtype, base).compress(plain, delta_second_data=base)
                pickle.dump((key, tensor.dtype, tuple(tensor.shape), len(coded)), file)
                file.write(coded)
        self.unsynced = step

    def wait(self):
        self.sync(self.unsynced)

    def load(self, step):
        state, bases = {}, self.bases(step)
        with open(self.path(step), "rb") as file:
            while file.peek(1):
                key, dtype, shape, size = pickle.load(file)
                base = bases.get(key)
                plain = self.codec(dtype, base).decompress(file.read(size), delta_second_data=base)
                with warnings.catch_warnings(action="ignore"):
                    state[key] = torch.frombuffer(plain, dtype=dtype).view(shape)
        return state


class ZipnnChained(Zipnn):
    """Each step as a delta from the one before, with no bound on the chain: ZipNN's smallest.
    It is measured for size alone, and steps are loaded in the order they were saved."""

    name = "ZipNN, chained deltas"

    def __init__(self, bench):
        super().__init__(bench)
        self.last_step, self.last = None, {}

    def bases(self, step):
        return self.last if self.last and self.last_step < step else {}

    def remember(self, step, state):
        self.last_step = step
        self.last = {key: t.view(torch.uint8).numpy().tobytes() for key, t in state.items()}

    def save(self, step, state):
        super().save(step, state)
        self.remember(step, state)

    def load(self, step):
        state = super().load(step)
        self.remember(step, state)
        return state


class Limit(Peer):
    """No format and no checks: a copy into memory that is reused, then direct I/O from there."""

    name = "memory copy, direct I/O"
    BLOCK = 16 * MIB
    buffer = None

    @staticmethod
    def allocate(like):
        size = state_bytes(like)
        buffer = mmap.mmap(-1, size + -size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        pieces = torch.frombuffer(buffer, dtype=torch.uint8)[:size]
        pieces = pieces.split([tensor.nbytes for tensor in like.values()])
        pairs = zip(like.items(), pieces, strict=True)
        return buffer, {key: piece.view(t.dtype).view(t.shape) for (key, t), piece in pairs}

    def transfer(self, step, flags, call, buffer):
        descriptor = os.open(self.path(step), flags | os.O_DIRECT)
        done = 0
        while done < len(buffer):
            done += call(descriptor, [memoryview(buffer)[done : done + self.BLOCK]])
        os.close(descriptor)

    def save(self, step, state):
        if self.buffer is None:
            self.buffer, self.copy = self.allocate(state)
        torch._foreach_copy_(list(self.copy.values()), list(state.values()))
        self.unwritten = step

    def wait(self):
        self.transfer(self.unwritten, os.O_WRONLY | os.O_CREAT, os.writev, self.buffer)
        self.sync(self.unwritten)

    def load(self, step):
        buffer, state = self.allocate(self.copy)
        self.transfer(step, os.O_RDONLY, os.readv, buffer)
        return state


RIVALS = [TorchSave, Safetensors, Dcp, TorchCheckpointing, Orbax, Moonclip, Tensorizer, Zipnn]
LOADERS = [Fastsafetensors, ModelStreamer]
