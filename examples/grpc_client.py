"""Talk to a vattn server over gRPC. Start the server first, and pass its address if that is not the default:

vattn serve HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import sys

from vattn import Client, SamplingParams

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
with Client(address, api_key=os.environ.get("VATTN_API_KEY")) as client:
    for result in client.generate(["Water boils at", "One, two,"], SamplingParams(temperature=0, max_tokens=8)):
        print(f"{result.prompt}{result.outputs[0].text}")

    question = [{"role": "user", "content": "What is the capital of France?"}]
    for piece in client.stream(question, SamplingParams(temperature=0, max_tokens=50)):
        print(piece.outputs[0].text, end="", flush=True)
    print()
