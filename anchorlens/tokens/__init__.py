"""From text to tokens with named anchors."""
