"""The feature maps that `widegauss.features` exports."""
