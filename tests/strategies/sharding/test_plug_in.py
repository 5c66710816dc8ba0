from parity import Script, assert_matches_reference

import trainer_ext
from strategies.sharding.base import DataParallel


def test_a_sharding_plug_in_trains():
    class AllReduceAtTheEnd(DataParallel):
        def begin_step(self):
            assert self.part.root_slots and self.part.layers and self.topology.sharding.size == 2

        def holds(self, weight):
            return any(weight is each for each in self.part.parameters())

        def before_backward(self, output, *, is_complete, is_last):
            return output

        def run_deferred(self, gradients, *, is_last):
            for _, accumulate in gradients:
                accumulate()

        def finish_step(self):
            for parameter in self.part.parameters():
                self.topology.gradient.all_reduce(parameter.grad).wait()
            return set(self.part.parameters())

    class Registering(Script):
        def trainer(self, layout, folder):
            trainer_ext.register("sharding", "mine")(AllReduceAtTheEnd)
            return super().trainer(layout, folder)

    assert_matches_reference(Registering(), {"sharding": "mine"})
