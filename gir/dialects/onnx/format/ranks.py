"""The ranks of ONNX's inputs. Where a scalar is specified, ONNX Runtime mostly takes a vector of one element too."""

from gir.dialects.ranks import Ranks

ranks = Ranks(
    {
        "Clip": "* 01 01",
        "Reshape Expand Tile": "* 1",
        "ConstantOfShape": "1",
        "Squeeze Unsqueeze": "* 01",
        "Slice": "1+ 1 1 1 1",
        "Split": "1+ 1",
        "Pad": "* 12 01 1",
        "Range": "01 01 01",
        "TopK": "1+ 1",
        "CumSum CumProd": "1+ 01",
        "Gather GatherElements GatherND ScatterElements ScatterND Concat Softmax LogSoftmax Hardmax": "1+",
        "MatMul MatMulInteger": "1+ 1+",
        "Gemm": "2 2 012",
        "Conv ConvTranspose": "3+ 3+ 1",
        "MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool": "3+",
        "InstanceNormalization": "3+ 1 1",
        "LayerNormalization RMSNormalization": "1+",
        "DepthToSpace SpaceToDepth LRN": "4",
        "Trilu": "2+ 01",
        "EyeLike": "2",
        "LSTM GRU RNN": "3 3 3 2 1 3 3 2",
        "Attention": "34 34 34",
        "RotaryEmbedding": "34 23 23 2",
        "NonMaxSuppression": "3 3 01 01 01",
        "RoiAlign": "4 2 1",
    }
)
