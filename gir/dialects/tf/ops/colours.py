"""The colours of images."""

from gir.dialects.tf.dialect import tf
from gir.ops import colours

tf.maps(colours.RgbToHsv, "RGBToHSV")
tf.maps(colours.HsvToRgb, "HSVToRGB")
tf.maps(colours.AdjustHue, "AdjustHue")
tf.maps(colours.AdjustSaturation, "AdjustSaturation")
tf.maps(colours.AdjustContrast, "AdjustContrastv2")
