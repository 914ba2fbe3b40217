import asyncio
import pickle
import time
from types import SimpleNamespace

from pipeline.publisher.commands import Commands
from pipeline.publisher.deadline import Origin
from pipeline.ring.frames import CancelWrites, WriteResult


async def test_a_hang_up_withdraws_all_that_its_sender_has_waiting_and_no_other():
    pushed, loop = [], asyncio.get_running_loop()

    def push(kind, device, parts):
        pushed.append((device, pickle.loads(parts[0])))
        return True

    commands, leaving, staying = Commands(SimpleNamespace(push=push)), loop.create_future(), loop.create_future()

    def send(index, hung_up):
        device = SimpleNamespace(index=index, settings=SimpleNamespace(timeout=60))
        commands.send(device, 1, [(0, 1, True)], time.monotonic() + 60, Origin(0, hung_up=hung_up))
        return pushed[-1][1].request

    commands.resolve(WriteResult(send(0, leaving), [0]))
    await asyncio.sleep(0)
    answered, *waiting, _ = send(1, leaving), send(2, leaving), send(3, leaving), send(4, staying)
    commands.resolve(WriteResult(answered, [0]))
    await asyncio.sleep(0)
    pushed.clear()
    leaving.set_result(None)
    await asyncio.sleep(0)
    assert sorted(pushed) == [(2, CancelWrites(waiting[0])), (3, CancelWrites(waiting[1]))]
    commands.give_up()
