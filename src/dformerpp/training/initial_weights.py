"""Which model a run trains, and the weights that it starts from."""

from torch import Tensor, nn

from dformerpp.console import log
from dformerpp.data.readers.labels import Classes
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.devices import seed_random_numbers
from dformerpp.errors import InputError, listing
from dformerpp.models.record import ModelRecord
from dformerpp.models.registry import find_record
from dformerpp.training.plan import Plan
from dformerpp.training.settings.fields import NO_INIT, TIMM_INIT
from dformerpp.training.settings.request import Request
from dformerpp.training.tasks.task import Task
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import bundled_models, load_bundled, load_weights

CLASSIFIER = "head.classifier."


def choose_model(request: Request, task: Task) -> tuple[ModelRecord, Weights | None]:
    """The model's record, and the weights of `init` if there are any."""
    asked = request.asked()
    record = find_record(asked.get("model") or request.default_model())
    source = asked.get("init")
    if source is None and request.recipe.needs_init:
        raise InputError(
            "This recipe fine-tunes a pretrained encoder. Give it as --init, or start from scratch with --init none."
        )
    if source is None:
        bundled = (load_bundled(name) for name, model in bundled_models().items() if model == record.name)
        return record, next(filter(task.gains_from, bundled), None)
    if source == TIMM_INIT and not record.load_timm_weights:
        raise InputError(f"--init {TIMM_INIT} is for a model such as timm:resnet18. Name one with --model.")
    if source in (NO_INIT, TIMM_INIT):
        return record, None
    init = load_weights(source)
    if "model" in asked and record.name != init.config.model:
        raise InputError(f"{init.source} holds a {init.config.model}, not a {record.name}. Leave out --model.")
    return find_record(init.config.model), init


def public_encoder(record: ModelRecord, init: Weights | None) -> PretrainedEncoder | None:
    """The encoder starts as the public one, unless `init` has tuned it."""
    return init.config.encoder if init else record.pretrained_encoder


def initial_tensors(task: Task, plan: Plan, init: Weights | None) -> dict[str, Tensor]:
    record = find_record(plan.config.model)
    seed_random_numbers(plan.settings.seed)
    model = task.create_model(plan.with_config(encoder=public_encoder(record, init)))
    if plan.settings.init == TIMM_INIT and record.load_timm_weights:
        record.load_timm_weights(model.get_submodule("encoder"))
    elif init and init.config.variant == plan.config.variant:
        init.load_into(model, _fresh_parts(plan, init))
    elif init:
        _transfer(init, model, _fresh_parts(plan, init))
    if init and plan.config.labels and init.has_other_classes(plan.config.labels):
        _keep_known_classes(init, model, plan.config.labels)
    return plan.config.stored_part(model.state_dict())


def _fresh_parts(plan: Plan, init: Weights) -> tuple[str, ...]:
    """The starts of the names of the tensors that `init` does not supply."""
    if plan.config.labels is None or init.config.labels is None:
        return ("head.",)
    return (CLASSIFIER,) if init.has_other_classes(plan.config.labels) else ()


def _keep_known_classes(init: Weights, model: nn.Module, classes: Classes) -> None:
    """Copies the classifier's rows for the classes that `init` has under the same name."""
    matches = classes.matches(init.require_classes())
    for key, rows in model.state_dict().items():
        if key.startswith(CLASSIFIER):
            rows[list(matches)] = init.tensors[key][list(matches.values())].to(rows.dtype)
    new = [name for number, name in enumerate(classes.names) if number not in matches]
    starting = f" These start anew: {listing(new)}." if new else ""
    log.info(f"{init.source} has other classes. The {len(matches)} that match by name keep their classifier.{starting}")


def _transfer(init: Weights, model: nn.Module, fresh: tuple[str, ...]) -> None:
    """Copies what another variant of the model has in common with this one."""
    init.create_model()  # refuses weights that are not whole
    stored = init.config.stored_part(model.state_dict())
    wanted = {key: value for key, value in stored.items() if not key.startswith(fresh)}
    shared = {key: _adapted(key, init.tensors[key], value) for key, value in wanted.items() if key in init.tensors}
    model.load_state_dict({key: value for key, value in shared.items() if value is not None}, strict=False)
    new = [key for key in wanted if shared.get(key) is None]
    started = f" Of its tensors, {len(new)} start anew: {listing(new, 2)}." if new else ""
    log.info(f"Converting {init.source} to this run's variant of the model.{started}")


def _adapted(key: str, theirs: Tensor, ours: Tensor) -> Tensor | None:
    if theirs.shape == ours.shape:
        return theirs
    if "depth" in key and theirs.ndim == 4 and {theirs.shape[1], ours.shape[1]} == {1, 3}:
        # The depth stem changes between three input channels and one. A grey image gives what it gave before.
        stem = theirs.sum(1, keepdim=True).expand(-1, ours.shape[1], -1, -1) / ours.shape[1]
        return stem if stem.shape == ours.shape else None
    return None
