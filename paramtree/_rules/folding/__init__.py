"""The rules that make plain weights from quantized codes, adapters and weight norm."""
