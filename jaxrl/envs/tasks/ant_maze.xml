<!-- The ant and the U-shaped maze of Nachum et al. 2018 (arXiv:1805.08296, appendix C).
     EnvPool's Ant needs a body named torso, one free joint, eight hinges and eight motors. -->
<mujoco model="ant_maze">
  <option integrator="RK4" timestep="0.02"/>
  <visual>
    <quality shadowsize="0" offsamples="0"/>
    <headlight ambient="0.5 0.5 0.5"/>
  </visual>
  <default>
    <geom conaffinity="0" density="5" friction="1 0.5 0.5" margin="0.01" rgba="0.9 0.4 0.1 1"/>
    <motor ctrlrange="-1 1" gear="30"/>
    <default class="leg">
      <joint armature="1" axis="0 0 1" damping="1" range="-30 30"/>
      <geom size="0.08" type="capsule"/>
    </default>
    <default class="wall">
      <geom conaffinity="1" contype="0" rgba="0.35 0.4 0.5 1" type="box"/>
    </default>
  </default>
  <worldbody>
    <camera name="track" pos="8 8 36"/>
    <geom class="wall" rgba="0.9 0.9 0.85 1" size="40 40 1" type="plane"/>
    <!-- Cells are 8 wide. The free ones lead from (0, 0) by (16, 0) and (16, 16) to (0, 16). -->
    <geom class="wall" pos="4 8 2" size="8 4 2"/>
    <geom class="wall" pos="8 -8 2" size="20 4 2"/>
    <geom class="wall" pos="8 24 2" size="20 4 2"/>
    <geom class="wall" pos="-8 8 2" size="4 12 2"/>
    <geom class="wall" pos="24 8 2" size="4 12 2"/>
    <site name="far_goal" pos="0 16 0" rgba="0.1 0.7 0.2 1" size="0.6"/>
    <body name="torso" pos="0 0 0.75">
      <freejoint/>
      <geom size="0.25"/>
      <geom class="leg" fromto="0 0 0 0.2 0.2 0"/>
      <body childclass="leg" pos="0.2 0.2 0">
        <joint name="hip_ne"/>
        <geom fromto="0 0 0 0.2 0.2 0"/>
        <body pos="0.2 0.2 0">
          <joint name="ankle_ne" axis="-1 1 0" range="30 70"/>
          <geom fromto="0 0 0 0.4 0.4 0"/>
        </body>
      </body>
      <geom class="leg" fromto="0 0 0 -0.2 0.2 0"/>
      <body childclass="leg" pos="-0.2 0.2 0">
        <joint name="hip_nw"/>
        <geom fromto="0 0 0 -0.2 0.2 0"/>
        <body pos="-0.2 0.2 0">
          <joint name="ankle_nw" axis="-1 -1 0" range="30 70"/>
          <geom fromto="0 0 0 -0.4 0.4 0"/>
        </body>
      </body>
      <geom class="leg" fromto="0 0 0 -0.2 -0.2 0"/>
      <body childclass="leg" pos="-0.2 -0.2 0">
        <joint name="hip_sw"/>
        <geom fromto="0 0 0 -0.2 -0.2 0"/>
        <body pos="-0.2 -0.2 0">
          <joint name="ankle_sw" axis="1 -1 0" range="30 70"/>
          <geom fromto="0 0 0 -0.4 -0.4 0"/>
        </body>
      </body>
      <geom class="leg" fromto="0 0 0 0.2 -0.2 0"/>
      <body childclass="leg" pos="0.2 -0.2 0">
        <joint name="hip_se"/>
        <geom fromto="0 0 0 0.2 -0.2 0"/>
        <body pos="0.2 -0.2 0">
          <joint name="ankle_se" axis="1 1 0" range="30 70"/>
          <geom fromto="0 0 0 0.4 -0.4 0"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="hip_ne"/>
    <motor joint="ankle_ne"/>
    <motor joint="hip_nw"/>
    <motor joint="ankle_nw"/>
    <motor joint="hip_sw"/>
    <motor joint="ankle_sw"/>
    <motor joint="hip_se"/>
    <motor joint="ankle_se"/>
  </actuator>
</mujoco>
