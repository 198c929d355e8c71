# FORWARD
from lehr.commands.gpu_check.processes import Options as Options
