"""The built-in methods: where each lives, and what `featcache methods` says of it.

It imports none of them, since torch takes seconds to load. A test holds each entry to its class.
"""

from typing import NamedTuple


class Listed(NamedTuple):
    home: str
    uses: str
    idea: str


BUILT_IN = {
    "zero-shot": Listed(
        "zero_shot:ZeroShot", "embedding", "The cosine to each class's templates. Uses no label."
    ),
    "linear-probe": Listed(
        "linear_probe:LinearProbe",
        "embedding",
        "Logistic regression on the embedding. Uses no text.",
    ),
    "tcla": Listed(
        "tcla:Tcla",
        "layers",
        "Multi-layer prototypes correct the zero-shot logits, in closed form.",
    ),
    "simnl": Listed(
        "simnl:SimNL",
        "views",
        "Learns what a class is and what it is not, and fuses the two scores.",
    ),
    "scan": Listed(
        "scan:Scan", "views", "SimNL with confusion-aware negatives, routed for each query."
    ),
    "layer-ridge": Listed(
        "layer_ridge.method:LayerRidge",
        "layers, views, all encoders",
        "Ridge regression on every layer with the text as its prior, tuned in closed form.",
    ),
    "layer-ridge-pool": Listed(
        "layer_ridge.pool:LayerRidgePool",
        "layers, all encoders, pool",
        "layer-ridge, self-trained on training images whose labels it never sees.",
    ),
    "tip-adapter": Listed(
        "tip_adapter:TipAdapter",
        "views",
        "Adds a cache of the support's embeddings to the zero-shot logits.",
    ),
    "tip-adapter-f": Listed(
        "tip_adapter:TipAdapterF", "views", "Tip-Adapter with its keys fine-tuned."
    ),
    "ape": Listed(
        "ape:Ape",
        "views",
        "Tip-Adapter on the most telling channels, with keys weighted by how far text misses them.",
    ),
    "ape-t": Listed(
        "ape:ApeT",
        "views",
        "APE with a learnt residual per class on the refined channels, and a learnt weight per key.",
    ),
    "proker": Listed(
        "proker:ProKeR", "views", "Kernel ridge regression on what the zero-shot cosines get wrong."
    ),
    "gda": Listed(
        "gda:Gda",
        "views",
        "Adds Gaussian discriminant analysis, with one shrunk covariance, to the zero-shot logits.",
    ),
    "clip-adapter": Listed(
        "clip_adapter:ClipAdapter",
        "views",
        "A small bottleneck network on the raw embedding, blended with it.",
    ),
    "taskres": Listed(
        "taskres:TaskRes", "views", "A learnt residual on each class's raw text embedding."
    ),
    "graph-adapter": Listed(
        "graph_adapter:GraphAdapter",
        "views",
        "Adjusts each class's text by one graph convolution over the texts and one over the images.",
    ),
    "ldc": Listed(
        "ldc:Ldc",
        "layers, images",
        "Adapts four layers' token maps, and learns what zero-shot confuses. It reads the images.",
    ),
    "ldc-pooled": Listed(
        "ldc:LdcPooled",
        "layers, views",
        "LDC's two heads on four pooled layers. It needs no images, and is not LDC itself.",
    ),
    "coop": Listed(
        "prompt_learning.coop:CoOp",
        "views, text tower",
        "Learns the words before the class name. Given `words`, it starts from them.",
    ),
    "cocoop": Listed(
        "prompt_learning.cocoop:CoCoOp",
        "views, text tower",
        "CoOp with a context that shifts for each image, so each image runs the text tower.",
    ),
    "prograd": Listed(
        "prompt_learning.prograd:ProGrad",
        "views, text tower",
        "CoOp, stepping only in ways that do not oppose the zero-shot prediction.",
    ),
    "biomedcoop": Listed(
        "prompt_learning.biomedcoop:BiomedCoOp",
        "views, text tower",
        "CoOp, held near the class descriptions and taught by those that are not outliers.",
    ),
    "tpt": Listed(
        "prompt_learning.tpt:Tpt",
        "query views, text tower",
        "For each test image, one step on the context that makes its views agree. Uses no label.",
    ),
}
