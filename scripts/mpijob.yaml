# Trains on two Kubernetes nodes with four GPUs each, under Kubeflow's MPI operator. See docs/clusters.md.
#
# For one GPU and many CPU nodes that only act, the launcher's pod learns, since all workers have to be alike:
#   - set `runLauncherAsWorker: true`, `slotsPerWorker: 1`, and the workers' `replicas` to the number of CPU nodes;
#   - copy the workers' `resources`, `volumeMounts` and `volumes` to the launcher, with `nvidia.com/gpu: "1"`;
#   - remove `nvidia.com/gpu` from the workers, and give the job `actors.envs` for all of their cores.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: breakout
spec:
  slotsPerWorker: 4
  runLauncherAsWorker: false
  runPolicy:
    backoffLimit: 6 # for crashes, for nodes that vanish without notice, and for workers that stay away
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: launcher
              image: hvd-rl:mpi
              envFrom:
                - secretRef: { name: bucket-keys }
                  prefix: FOR_RANKS_ # the ranks get each of its variables, without this prefix
              env:
                - { name: WAIT_SECONDS, value: "900" } # for all workers to answer, at each attempt
              command:
                - bash
                - -c
                - |
                  trap 'leaving=1' TERM
                  for name in ${!FOR_RANKS_@}; do export "${name#FOR_RANKS_}=${!name}"; done
                  for name in PATH LD_LIBRARY_PATH ${!AWS_@} ${!FOR_RANKS_@}; do
                    [[ -v $name ]] && passed+=(-x "${name#FOR_RANKS_}")
                  done
                  while [[ ! $leaving ]]; do
                    SECONDS=0
                    while read -r worker _; do
                      [[ ${worker%%.*} == "$HOSTNAME" ]] && continue
                      until ssh -n -o ConnectTimeout=5 "$worker" true || [[ $leaving ]]; do
                        if [[ $SECONDS -ge $WAIT_SECONDS ]]; then
                          echo "error: $worker did not answer within WAIT_SECONDS, which is $WAIT_SECONDS." >&2
                          exit 1
                        fi
                        sleep 5
                      done
                    done <"$OMPI_MCA_orte_default_hostfile"
                    [[ $leaving ]] && break
                    mpirun --bind-to none "${passed[@]}" "$@"
                    status=$?
                    [[ $status == 75 ]] || exit $status
                    echo "Stopped with a checkpoint. The job resumes once all workers answer."
                    sleep 10
                  done
                  exit 75
                - launcher
              args:
                - hvd-rl
                - train
                - atari
                - env.id=ALE/Breakout-v5
                - checkpoint.mirror=s3://bucket/runs/breakout
                - checkpoint.every_seconds=120
                - --run=/app/runs/breakout
    Worker:
      replicas: 2
      restartPolicy: OnFailure # the operator replaces a deleted pod, but not one that has failed
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: worker
              image: hvd-rl:mpi
              args: [/usr/sbin/sshd, -De] # not `command`: the image's entry point stops the ranks on SIGTERM
              resources:
                requests: { cpu: "16", memory: 32Gi }
                limits: { nvidia.com/gpu: "4", memory: 32Gi }
              volumeMounts:
                - { name: runs, mountPath: /app/runs }
                - { name: shm, mountPath: /dev/shm }
          volumes:
            - { name: runs, emptyDir: {} }
            - { name: shm, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
