"""Handlers of `gradcheck` and `check`, which import torch."""

from argparse import Namespace

from nlpexp.cli import print_table
from nlpexp.errors import NlpexpError
from nlpexp.experiment.composition import Composer
from nlpexp.experiment.contract import BATCH_TOLERANCE, check_contract, check_model
from nlpexp.nn.gradcheck import KINK_STEP, STEP, TOLERANCE


def check_gradients(options: Namespace) -> None:
    """Run `nlpexp gradcheck`."""
    checks, batch_error = check_model(Composer(options.config_dir), options.overrides)
    rows = [["parameter", "shape", "relative error", ""]]
    for check in checks:
        shape, verdict = " × ".join(map(str, check.shape)), "ok" if check.passed else "WRONG"
        rows.append([check.parameter, shape, f"{check.error:.1e}", verdict])
    print_table(rows)
    print(f"In float64, with h = {STEP:g}. An error above {TOLERANCE:g} is wrong.")
    if retries := sum(check.retries for check in checks):
        print(f"In case of a kink, {retries} slopes were measured again with h = {KINK_STEP:g}.")
    if failed := [check.parameter for check in checks if not check.passed]:
        raise NlpexpError(f"The backward pass disagrees with the loss for: {', '.join(failed)}.")
    if batch_error is None:
        return
    if not batch_error <= BATCH_TOLERANCE:
        raise NlpexpError(
            f"A prediction depends on the rest of its batch: the loss differs by {batch_error:.1e} "
            "from that of the examples alone. Mask the padding after each layer, with "
            "words.layout.is_token, and let no operation mix a batch's rows."
        )
    print("Examples have the same loss alone as in a batch.")


def check_model_contract(options: Namespace) -> None:
    """Run `nlpexp check`."""
    has_failed = False
    for result in check_contract(Composer(options.config_dir), options.overrides):
        print(
            f"ok      {result.name}" if result.passed else f"FAILED  {result.name}. {result.hint}"
        )
        has_failed |= not result.passed
    if has_failed:
        raise NlpexpError("The model failed a check.")
