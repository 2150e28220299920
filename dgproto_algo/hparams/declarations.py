"""Every hyper-parameter, declared once. Validation and ``docs/hparams.md`` come from this file."""

from dataclasses import replace

from dgproto_algo.catalog import SMALL_IMAGES
from dgproto_algo.hparams.matrix import TRANSITIONS
from dgproto_algo.hparams.spec import (
    BELOW_ONE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    TEXT,
    Hparam,
    Scope,
    Variant,
    choice,
    integer,
    number,
    one_of,
    optional,
    power_of_ten,
    power_of_two,
    uniform,
)

PAPER_BACKBONE = "resnet50.tv_in1k"


def _scoped(scope: Scope, *hparams: Hparam) -> list[Hparam]:
    return [replace(hparam, scope=scope) for hparam in hparams]


def _of(algorithm: str, *hparams: Hparam) -> list[Hparam]:
    return [replace(hparam, algorithm=algorithm) for hparam in hparams]


# fmt: off
_TRAINING = _scoped(
    Scope.DOMAINBED,
    Hparam("lr", 5e-5, POSITIVE, "Adam's learning rate.", power_of_ten(-5, -3.5),
           (Variant(SMALL_IMAGES, 1e-3, power_of_ten(-4.5, -2.5)),)),
    Hparam("weight_decay", 0.0, NON_NEGATIVE, "Adam's L2 penalty.", power_of_ten(-6, -2),
           (Variant(SMALL_IMAGES, 0.0),)),
    Hparam("batch_size", 8, integer(1, 10**6), "Images per source domain and step.",
           power_of_two(3, 5.5),
           (Variant(SMALL_IMAGES, 64, power_of_two(3, 9)),
            Variant(("ARM",), 8),
            Variant(("DomainNet",), 8, power_of_two(3, 5)))),
    Hparam("data_augmentation", True, FLAG, "Augment the training images of image folders."),
    Hparam("class_balanced", False, FLAG, "Sample each domain's classes equally often."),
    Hparam("resnet18", False, FLAG, "Short for the backbone `resnet18.tv_in1k`."),
    Hparam("resnet50_augmix", False, FLAG, "Short for the backbone `resnet50.ram_in1k`."),
    Hparam("resnet_dropout", 0.0, BELOW_ONE,
           "Dropout on the pooled features. As in DomainBed, the small CNNs have none.",
           choice(0.0, 0.1, 0.5)),
    Hparam("freeze_bn", True, FLAG,
           "Keep the backbone's batch-norm statistics. Their scales and shifts still train."),
    Hparam("nonlinear_classifier", False, FLAG, "A three-layer classifier, not a linear one."),
)

_BACKBONE = [
    Hparam("backbone", PAPER_BACKBONE, TEXT,
           "A timm CNN or ViT, `facebook/dinov2-small` (or `base`, `large`, `giant`), `mnist_cnn` "
           "(DomainBed's network for 28 px) or the lighter `digits_cnn`.",
           variants=(Variant(("RotatedDigits",), "digits_cnn"),
                     Variant(SMALL_IMAGES, "mnist_cnn"))),
    Hparam("pretrained", True, FLAG, "Start the backbone from its published weights."),
    Hparam("weights", None, optional(TEXT),
           "A local `.safetensors` or `.pth` file of backbone weights, used instead of a "
           "download."),
    Hparam("image_size", 224, integer(16, 2048), "The side to which images are resized.",
           variants=(Variant(SMALL_IMAGES, 28),), scope=Scope.RUNNER),
    Hparam("freeze_until", None, optional(TEXT),
           "Freeze the backbone up to and including this stage: `stem`, a CNN's `layer1` and so "
           "on, a ViT's `block1` and so on, or `all`."),
    Hparam("class_token", True, FLAG,
           "Give the classifier a ViT's class token beside the mean of its patch tokens."),
    Hparam("map_size", None, optional(integer(1)),
           "Average the feature map down to at most this side, which shrinks cached features."),
    Hparam("precision", "default", one_of("default", "fp32", "tf32", "bf16"),
           "`default` is PyTorch's and DomainBed's: float32, with TF32 convolutions on recent "
           "GPUs. `fp32` allows no TF32, and `tf32` also in matrix products. `bf16` runs the "
           "backbone under autocast; heads, losses and prototypes stay in float32.",
           scope=Scope.RUNNER),
]

_NOISE = _scoped(
    Scope.NOISE,
    Hparam("noise_type", "none", one_of("none", "symm_inc", "symm_exc", "pair", "matrix"),
           "The protocol that corrupts the source domains' training labels."),
    Hparam("noise_rate", 0.0, FRACTION, "The share of each class whose label is redrawn."),
    Hparam("noise_matrix", None, optional(TRANSITIONS),
           "Your own protocol: row i gives the chance of each label for a redrawn image of class "
           "i. It implies the type `matrix` and, unless you give one, a rate of 1."),
    Hparam("noisy_val", False, FLAG, "Corrupt the validation labels too."),
)

_CLEANING = _scoped(
    Scope.RUNNER,
    Hparam("clean_labels", False, FLAG, "Find wrong training labels, and stop training on them."),
    Hparam("clean_rounds", 4, integer(1, 10**6),
           "How often labels are judged, evenly over the run. A frozen backbone judges once."),
    Hparam("clean_action", "drop", one_of("drop", "relabel"),
           "`relabel` keeps a flagged image under its suggested label, if that is 90% sure."),
)

_AVERAGING = _scoped(
    Scope.RUNNER,
    Hparam("swad", False, FLAG, "Also report the weights averaged over the loss valley."),
    Hparam("n_converge", 3, integer(1),
           "The valley starts at the first evaluation that is the lowest of this many."),
    Hparam("n_tolerance", 6, integer(1),
           "The valley ends after this many evaluations in a row above the threshold."),
    Hparam("tolerance_ratio", 0.3, NON_NEGATIVE,
           "How far the threshold lies above the loss at the valley's start.",
           variants=(Variant(("VLCS",), 0.2),)),
    Hparam("swad_stop", False, FLAG,
           "Stop when the valley ends. `iid` and `last` then come from a shorter run."),
    Hparam("eoa", False, FLAG, "Also report the best moving average of the weights."),
    Hparam("eoa_start", 100, integer(0), "The first step in the moving average."),
)

_PROTOCOLLAB = _of(
    "ProtoCollab",
    Hparam("lambda_margin", 0.01, NON_NEGATIVE, "Weight of margin ranking (Eq. 1); 0 skips it.",
           power_of_ten(-3, -1)),
    Hparam("lambda_align", 0.05, NON_NEGATIVE, "Weight of prototype alignment (Eq. 3); 0 skips it.",
           power_of_ten(-2.3, -0.3)),
    Hparam("lambda_collab", 0.05, NON_NEGATIVE,
           "Weight of collaborative attention (Eq. 11); 0 skips it.", power_of_ten(-2.3, -0.3)),
    Hparam("lambda_neg", 0.2, NON_NEGATIVE,
           "Weight of the negative loss within Eq. 11; 0 skips it.", uniform(0, 0.5)),
    Hparam("margin", 0.5, FRACTION, "η of Eq. 1, a difference of probabilities.",
           uniform(0.1, 0.9)),
    Hparam("top_k", 3, integer(1), "K of Eq. 1, capped at the number of other classes.",
           choice(1, 2, 3, 5)),
    Hparam("percentile", 67.0, number("from 0 to 100", lambda value: 0 <= value <= 100),
           "p of Eq. 4 and 5.", uniform(50, 90)),
    Hparam("proj_dim", 128, integer(1, 10**5), "Width of the space in which prototypes lie."),
    Hparam("proj_init_scale", 0.1, POSITIVE,
           "Initial size of the projection's last layer, relative to PyTorch's default."),
    Hparam("attention_grad", "head", one_of("head", "attended"),
           "Take the gradients of Eq. 6 and 7 through the classifier, or through CBAM as well."),
    Hparam("neg_loss", "ce", one_of("ce", "nlnl"),
           "Eq. 9's cross-entropy towards the negative label, or NLNL's loss away from it."),
)

_BASELINES = [
    Hparam("mmd_gamma", 1.0, NON_NEGATIVE, "CORAL: the penalty's weight.", power_of_ten(-1, 1),
           scope=Scope.DOMAINBED, algorithm="CORAL"),
    Hparam("rsc_f_drop_factor", 1 / 3, FRACTION, "RSC: the share of features muted.",
           uniform(0, 0.5), scope=Scope.DOMAINBED, algorithm="RSC"),
    Hparam("rsc_b_drop_factor", 1 / 3, FRACTION, "RSC: the share of samples muted.",
           uniform(0, 0.5), scope=Scope.DOMAINBED, algorithm="RSC"),
    Hparam("sag_w_adv", 0.1, NON_NEGATIVE, "SagNet: the adversarial loss's weight.",
           power_of_ten(-2, 1), scope=Scope.DOMAINBED, algorithm="SagNet"),
    Hparam("mixup_alpha", 0.2, POSITIVE, "Mixup: α of the Beta distribution.", power_of_ten(-1, 1),
           scope=Scope.DOMAINBED, algorithm="Mixup"),
    Hparam("mixstyle_p", 0.5, FRACTION, "MixStyle: the chance that a layer mixes in a step.",
           uniform(0.1, 0.9), algorithm="MixStyle"),
    Hparam("mixstyle_alpha", 0.1, POSITIVE, "MixStyle: α of the Beta distribution.",
           power_of_ten(-1, 0), algorithm="MixStyle"),
    Hparam("sam_rho", 0.05, NON_NEGATIVE, "SAM: the radius ρ.", choice(0.01, 0.02, 0.05, 0.1),
           algorithm="SAM"),
    Hparam("cutmix_beta", 1.0, POSITIVE, "CutMix: β of the Beta distribution.",
           power_of_ten(-0.5, 0.5), algorithm="CutMix"),
    Hparam("cutmix_prob", 1.0, FRACTION, "CutMix: the chance that a step pastes a box.",
           uniform(0.5, 1), algorithm="CutMix"),
    Hparam("miro_lambda", 0.01, NON_NEGATIVE, "MIRO: the penalty's weight.",
           choice(0.001, 0.01, 0.1, 1.0), algorithm="MIRO"),
    Hparam("miro_lr_mult", 10.0, POSITIVE, "MIRO: the variances' learning rate, over `lr`.",
           algorithm="MIRO"),
]
# fmt: on

GROUPS = {
    "Training": _TRAINING,
    "Backbone": _BACKBONE,
    "Label noise": _NOISE,
    "Label cleaning": _CLEANING,
    "Weight averaging": _AVERAGING,
    "ProtoCollab": _PROTOCOLLAB,
    "Baselines": _BASELINES,
}

HPARAMS = {hparam.name: hparam for group in GROUPS.values() for hparam in group}
NOISE_KEYS = [name for name, hparam in HPARAMS.items() if hparam.scope == Scope.NOISE]
