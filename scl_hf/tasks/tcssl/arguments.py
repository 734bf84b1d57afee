"""The arguments of `TCSSLTrainer`."""

from dataclasses import dataclass

from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.training.arguments import BaseTrainingArguments

SELECTIONS = ("time_consistency", "confidence", "uniform")
_SHARES = ("first_share", "last_share", "max_confidence", "tracker_rate", "teacher_rate")
_POSITIVE = ("tracker_temperature", "sharpening_temperature", "contrastive_temperature")
_NOT_NEGATIVE = ("warm_rounds", "consistency_weight", "contrastive_weight", "pseudo_label_weight", "mixup_alpha")
_SWITCHES = ("selection", "sample_selection", "balance_classes", "flip", "linear_probe", "freeze_backbone")
SETTINGS = (*_SWITCHES, *_SHARES, *_POSITIVE, *_NOT_NEGATIVE, "augmentation_strength", "head_learning_rate")


@dataclass
class TCSSLTrainingArguments(BaseTrainingArguments):
    """`TrainingArguments` with the settings of TC-SSL. An epoch is one round of selection and training."""

    objective: str | None = option(None, "supervised trains on the labelled images only.")
    num_train_epochs: float = option(30, "T, the number of rounds.")
    per_device_train_batch_size: int = option(64, "Half of it labelled, and half selected.")
    warm_rounds: int = option(3, "T0, the first rounds, on labelled images only.")
    round_size: int | None = option(None, "The images that a round trains on. Unset: twice the unlabelled ones.")

    linear_probe: bool = option(False, "Start the head from a logistic regression on the labelled images' features.")
    freeze_backbone: bool = option(False, "Train the head alone, on features that are computed once.")
    head_learning_rate: float | None = option(None, "For the classifier's last layer. Unset: learning_rate.")

    selection: str = option("time_consistency", "Or confidence, or uniform.")
    sample_selection: bool = option(False, "Draw with probabilities in proportion to exp(c), and not the top k.")
    balance_classes: bool = option(True, "Select each predicted class in its share of the labelled images.")
    first_share: float = option(0.3, "The share of the unlabelled images that is selected after the warm rounds.")
    last_share: float = option(0.8, "The share in the last round. It grows by the same factor every round.")
    max_confidence: float = option(0.9999, "Images that are predicted with more than this are not selected.")
    tracker_rate: float = option(0.3, "Gamma c, the weight of the newest score in the time consistency.")
    tracker_temperature: float = option(0.3, "Divides the logits that time consistency is measured on.")
    teacher_rate: float = option(0.02, "Gamma theta, the weight of each step's weights in the teacher's.")

    consistency_weight: float = option(1.0, "Lambda cs.")
    contrastive_weight: float = option(0.1, "Lambda ct.")
    pseudo_label_weight: float = option(1.0, "Lambda ce.")
    sharpening_temperature: float = option(0.3, "Divides the teacher's logits, for the pseudo targets.")
    contrastive_temperature: float = option(0.2, "Divides the cosine similarities.")
    mixup_alpha: float = option(0.3, "Of the Beta distribution that mixing weights come from; 0 for no MixUp.")
    augmentation_strength: float = option(0.5, "From 0, shifts and flips only, to 1.")
    flip: bool = option(True, "Mirror half the views. Switch it off for text, digits and the like.")

    def __post_init__(self) -> None:
        rules = [
            (_SHARES, lambda value: 0 < value <= 1, "above 0 and at most 1"),
            (_POSITIVE, lambda value: value > 0, "above 0"),
            (_NOT_NEGATIVE, lambda value: value >= 0, "0 or more"),
            (["augmentation_strength"], lambda value: 0 <= value <= 1, "from 0 to 1"),
            (["round_size", "head_learning_rate"], lambda value: value is None or value > 0, "above 0"),
            (["selection"], lambda value: value in SELECTIONS, " or ".join(SELECTIONS)),
            (["objective"], lambda value: value in (None, "supervised"), "unset or supervised"),
            (["per_device_train_batch_size"], lambda value: value % 2 == 0, "even, since half is labelled"),
        ]
        for names, valid, expected in rules:
            for name in names:
                if not valid(value := getattr(self, name)):
                    raise InputError(f"{name} must be {expected}, not {value!r}.")
        super().__post_init__()
        if self.freeze_backbone:
            self.activation_checkpointing = False  # no gradient passes through the backbone
        if self.deepspeed_plugin or self.fsdp:
            raise InputError("TC-SSL keeps a whole teacher on each device, so it runs with DDP, not ZeRO or FSDP.")
