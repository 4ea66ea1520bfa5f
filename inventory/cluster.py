"""An example fleet. Uncomment it, put in your own hosts, and run: invoke plan --inventory inventory/cluster.py

It is commented out so that nothing connects to these made-up names.
"""

# A group is a list of hosts, or a pair of that list and the settings that they share.
# _shared = {"ssh_user": "ops", "_sudo": True, "peer_firewall": True}
#
# front = (
#     [
#         (
#             "ctl-01",
#             {
#                 "device": "cpu",
#                 # Under `serve`, a host gets only the stacks that its services need. The web UI needs torch.
#                 "serve": [
#                     # One URL for every model of vLLM and llama.cpp. Keys are read on the control machine.
#                     {"kind": "gateway", "listen": "0.0.0.0", "api_keys": {"search": {"env": "SEARCH_KEY"}}},
#                     {"kind": "fastchat_controller"},
#                     {"kind": "fastchat_api", "port": 8001, "listen": "0.0.0.0", "api_key": {"env": "FLEET_API_KEY"}},
#                     {"kind": "fastchat_web"},
#                 ],
#             },
#         ),
#     ],
#     _shared,
# )
#
# # gpufleet puts these four replicas where they fit.
# _chat = {"kind": "vllm", "name": "chat", "model": "Qwen/Qwen3-32B", "gpu_count": 2, "fleet_replicas": 4}
# engines = (["llm-01", "llm-02", "llm-03"], _shared | {"serve": [_chat]})
#
# nodes = (
#     [
#         (
#             "gpu-01",
#             {
#                 "fastchat_workers": [{"name": "vicuna", "model": "lmsys/vicuna-7b-v1.5", "gpus": [0]}],
#                 "torchserve": [
#                     {
#                         "name": "classify",
#                         "gpus": "3-7",
#                         "models": {"sst2": {"archive": "models/sst2.mar", "sample": "A fine film."}},
#                     },
#                 ],
#             },
#         ),
#         (
#             "gpu-02",
#             {
#                 # No internet here: `invoke bundle` fills this folder, and the deploy uploads from it.
#                 "bundle": "bundle",
#                 "fastchat_workers": [{"name": "vicuna", "model": "lmsys/vicuna-7b-v1.5", "gpu_count": 2}],
#             },
#         ),
#         ("gpu-03", {"mii": [{"name": "chat", "model": "Intel/neural-chat-7b-v3-1", "gpu_count": 2}]}),
#         # Deploys leave this one alone. validate examines it, and the environment that python names.
#         ("old-07", {"managed": False, "python": "/opt/conda/envs/llm/bin/python"}),
#     ],
#     _shared,
# )
