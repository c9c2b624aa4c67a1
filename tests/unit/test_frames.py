"""Which variables of a running function matter, and setting them."""

import sys

from rank_runtime.capture.state.frames import dead_variables, set_variable, variables_of


def dead_here():
    frame = sys._getframe(1)
    return dead_variables(frame.f_code, frame.f_lasti)


def test_a_variable_is_dead_if_it_is_set_before_it_is_read():
    def train(total=0, found=None, in_handler=1, in_closure=2):
        for number in range(2):
            found = dead_here()
            with open(__file__) as file:
                logits = [number, file]
            try:
                total += len(logits)
            except ValueError:
                print(in_handler)
        return found, lambda: in_closure

    assert train()[0] == {"file", "logits", "found"}


def test_nothing_is_dead_if_the_code_asks_for_all_variables():
    def train(unused=1):
        return dead_here(), locals()

    assert train()[0] == set()


def test_a_variable_is_set_in_a_function_and_in_a_generator():
    def count(number=0):
        while True:
            yield (number := number + 1)

    own, numbers = 1, count()
    next(numbers)
    set_variable(sys._getframe(), "own", 2)
    set_variable(numbers.gi_frame, "number", 7)

    assert (own, variables_of(numbers.gi_frame), next(numbers)) == (2, {"number": 7}, 8)
